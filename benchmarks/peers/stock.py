"""transformers' own two ways to answer many prompts. Greedy, and deaf to end tokens, as on every side."""

import time
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.checks import WrongAnswer
from benchmarks.prompts import AT_A_TIME, Prompt, Timed
from benchmarks.texts import GENERATOR

_PAGE_SIZE = 32
_LONGEST = 200 + 128


class Stock:
    def __init__(self, dtype: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(GENERATOR, dtype=dtype).eval()
        self._model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def static(self, prompts: Sequence[Prompt]) -> Timed:
        """One padded `generate()` batch, which runs until its longest answer is done."""
        width = max(len(prompt.tokens) for prompt in prompts)
        ids = torch.tensor([[-1] * (width - len(prompt.tokens)) + list(prompt.tokens) for prompt in prompts])
        steps = max(prompt.answer_tokens for prompt in prompts)
        start = time.perf_counter()
        with torch.inference_mode():
            rows = self._model.generate(ids.clamp(0), attention_mask=(ids >= 0).long(), max_new_tokens=steps)
        seconds = time.perf_counter() - start
        answers = zip(rows[:, width:].tolist(), prompts, strict=True)
        return Timed(seconds, [row[: prompt.answer_tokens] for row, prompt in answers])

    def continuous(self, max_batch_tokens: int, prompts: Sequence[Prompt]) -> Timed:
        """Its continuous batching, with a new request for each that ends. Setting it up is not timed."""
        batching = ContinuousBatchingConfig(
            page_size=_PAGE_SIZE,
            num_blocks=2 * AT_A_TIME * _LONGEST // _PAGE_SIZE,
            max_batch_tokens=max_batch_tokens,
            max_requests_per_batch=AT_A_TIME,
        )
        greedy = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
        answers: dict[int, list[int]] = {}
        with self._model.continuous_batching_context_manager(
            greedy, continuous_batching_config=batching
        ) as manager:

            def collect() -> None:
                output = manager.get_result(timeout=300)
                if output is None or output.error:
                    raise WrongAnswer(f"transformers' continuous batching failed: {output and output.error}")
                answers[int(output.request_id)] = output.generated_tokens

            manager.add_request([1, 2], "-1", max_new_tokens=1)
            collect()
            answers.clear()
            start = time.perf_counter()
            for index, prompt in enumerate(prompts):
                if index >= AT_A_TIME:
                    collect()
                manager.add_request(list(prompt.tokens), str(index), max_new_tokens=prompt.answer_tokens)
            while len(answers) < len(prompts):
                collect()
            return Timed(time.perf_counter() - start, [answers[index] for index in range(len(prompts))])
