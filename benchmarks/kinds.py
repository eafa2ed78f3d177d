"""For each kind: the stock library's call, the same work asked of busload, and what counts as its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, pipeline

import busload
from benchmarks.checks import LOWEST_COSINE, SCORE_TOLERANCE, WrongAnswer, decode_vector, lowest_cosine
from benchmarks.greedy import Answer, check_greedy, load_generator
from benchmarks.machine import DEVICE, ON_GPU, fast_float, float_dtypes
from benchmarks.prompts import repeated_share

QUERY = "how is an exception handled?"
CHECKED = 16  # of a side's answers, spread over its rounds


class Kind(ABC):
    name: str  # of the client's method
    path: str
    job: Callable[..., object] | None = None
    unit = "inputs/s"
    request_size = 16
    batch_sizes: tuple[int, ...] = (
        (64, 128, 256, 512, 1024) if ON_GPU else (8, 32, 128)
    )  # for the stock library

    def __init__(self, model: str, max_tokens: int) -> None:
        self.model, self.max_tokens = model, max_tokens
        self.loaded = cache(self.load)
        self._float32 = cache(lambda texts: self.stock("float32", 4, list(texts)))

    def dtypes(self) -> list[str]:
        """That the stock library tries."""
        return float_dtypes()

    @abstractmethod
    def load(self, dtype: str) -> Any: ...

    @abstractmethod
    def stock(self, dtype: str, batch_size: int, texts: list[str]) -> list: ...

    def request(self, texts: list[str]) -> dict[str, Any]:
        """The client's arguments."""
        return {"input": texts}

    def body(self, texts: list[str]) -> dict[str, Any]:
        return self.request(texts)

    @abstractmethod
    def in_result(self, result: Any) -> list: ...

    @abstractmethod
    def in_reply(self, reply: dict[str, Any]) -> list: ...

    def in_row(self, row: dict[str, Any]) -> Any:
        raise NotImplementedError(f"no job can {self.name}")

    def work(self, answers: list) -> int:
        return len(answers)

    @abstractmethod
    def check(self, side: str, texts: list[str], answers: list) -> str:
        """How close the answers are to float32's. Raises `WrongAnswer` if that is not close enough."""

    def _beside_float32(self, texts: list[str], answers: list) -> tuple[list, list]:
        step = max(1, len(texts) // CHECKED)
        return answers[::step], self._float32(tuple(texts[::step]))


class Embed(Kind):
    name, path, job = "embed", "embeddings", staticmethod(busload.embed_file)

    def load(self, dtype: str) -> Any:
        return SentenceTransformer(self.model, device=DEVICE, model_kwargs={"dtype": dtype})

    def stock(self, dtype: str, batch_size: int, texts: list[str]) -> list:
        return list(self.loaded(dtype).encode(texts, batch_size=batch_size))

    def body(self, texts: list[str]) -> dict[str, Any]:
        return {"input": texts, "encoding_format": "base64"}

    def in_result(self, result: Any) -> list:
        return list(result.vectors)

    def in_reply(self, reply: dict[str, Any]) -> list:
        return [decode_vector(entry) for entry in reply["data"]]

    def in_row(self, row: dict[str, Any]) -> Any:
        return row["embedding"]

    def check(self, side: str, texts: list[str], answers: list) -> str:
        found, expected = map(np.array, self._beside_float32(texts, answers))
        return f"lowest cosine {lowest_cosine(side, found, expected, LOWEST_COSINE[fast_float()]):.5f}"


class Rerank(Kind):
    name, path = "rerank", "rerank"

    def load(self, dtype: str) -> Any:
        return CrossEncoder(self.model, device=DEVICE, model_kwargs={"dtype": dtype})

    def stock(self, dtype: str, batch_size: int, texts: list[str]) -> list:
        return list(self.loaded(dtype).predict([(QUERY, text) for text in texts], batch_size=batch_size))

    def request(self, texts: list[str]) -> dict[str, Any]:
        return {"query": QUERY, "documents": texts}

    def in_result(self, result: Any) -> list:
        return list(result.scores)

    def in_reply(self, reply: dict[str, Any]) -> list:
        return [entry["relevance_score"] for entry in sorted(reply["results"], key=lambda e: e["index"])]

    def check(self, side: str, texts: list[str], answers: list) -> str:
        return _within(side, *self._beside_float32(texts, answers), SCORE_TOLERANCE[fast_float()])


class Classify(Kind):
    """Of two labels. An answer is the chance of the first, which says both the label and its score."""

    name, path, job = "classify", "classify", staticmethod(busload.classify_file)

    def load(self, dtype: str) -> Any:
        return pipeline("text-classification", self.model, device=DEVICE, dtype=dtype)

    def stock(self, dtype: str, batch_size: int, texts: list[str]) -> list:
        def classify(batch: list[str]) -> list:
            return [self.in_row(row) for row in self.loaded(dtype)(batch, batch_size=batch_size)]

        return _by_length(classify, texts, len(texts))

    def in_result(self, result: Any) -> list:
        return list(map(self._chance, result.labels, result.scores))

    def in_reply(self, reply: dict[str, Any]) -> list:
        return [self.in_row(entry["labels"][0]) for entry in reply["data"]]

    def in_row(self, row: dict[str, Any]) -> Any:
        return self._chance(row["label"], row["score"])

    def check(self, side: str, texts: list[str], answers: list) -> str:
        # A chance moves by at most a quarter of what its logit does.
        return _within(side, *self._beside_float32(texts, answers), SCORE_TOLERANCE[fast_float()] / 4)

    def _chance(self, label: str, score: float) -> float:
        return score if label == self.loaded("float32").model.config.id2label[0] else 1 - score


class Generate(Kind):
    """Greedy, until the model ends its answer or reaches `max_tokens`."""

    name, path = "generate", "completions"
    unit = "output tokens/s"
    request_size = 1
    batch_sizes = (64,) if ON_GPU else (8, 16, 32)  # on a GPU, the host's time for a step rules

    def __init__(self, model: str, max_tokens: int) -> None:
        super().__init__(model, max_tokens)
        self._sampling = {"max_tokens": max_tokens, "temperature": 0}
        self.job = partial(busload.generate_file, chat=False, **self._sampling)
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token

    def dtypes(self) -> list[str]:
        """A GPU is as fast in either half, and may have no room for both."""
        return [fast_float()] if ON_GPU else float_dtypes()

    def load(self, dtype: str) -> Any:
        return load_generator(self.model, dtype)

    def stock(self, dtype: str, batch_size: int, texts: list[str]) -> list:
        model = self.loaded(dtype)
        continues = not model.config.is_encoder_decoder

        @torch.inference_mode()
        def generate(batch: list[str]) -> list:
            side = "left" if continues else "right"
            prompts = self._tokenizer(batch, padding=True, padding_side=side, return_tensors="pt")
            prompts = prompts.to(model.device)
            rows = model.generate(
                prompts.input_ids,
                attention_mask=prompts.attention_mask,
                max_new_tokens=self.max_tokens,
                do_sample=False,
                pad_token_id=self._tokenizer.pad_token_id,
            )
            answers = rows[:, prompts.input_ids.shape[1] :] if continues else rows
            return self._tokenizer.batch_decode(answers.tolist(), skip_special_tokens=True)

        return _by_length(generate, texts, batch_size)

    def request(self, texts: list[str]) -> dict[str, Any]:
        (prompt,) = texts
        return {"prompt": prompt, **self._sampling}

    def in_result(self, result: Any) -> list:
        return [result.text]

    def in_reply(self, reply: dict[str, Any]) -> list:
        return [choice["text"] for choice in reply["choices"]]

    def in_row(self, row: dict[str, Any]) -> Any:
        return row["text"]

    def work(self, answers: list) -> int:
        return sum(len(self._tokens(answer)) for answer in answers)

    def check(self, side: str, texts: list[str], answers: list) -> str:
        pairs = [
            Answer(tuple(self._tokenizer.encode(text)), self._tokens(answer))
            for text, answer in zip(texts, answers, strict=True)
        ]
        same, checked = check_greedy(side, pairs, exact=False, model=self.model)
        return f"{same} of {checked} tokens are float32's choice; {repeated_share(pairs):.0%} repeat"

    def _tokens(self, answer: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(answer, add_special_tokens=False))


KINDS = {kind.name: kind for kind in (Embed, Rerank, Classify, Generate)}


def _by_length(call: Callable[[list[str]], list], texts: list[str], batch_size: int) -> list:
    """Like lengths go together, as in `encode()`, so that the stock library pads as little as it can."""
    order = sorted(range(len(texts)), key=lambda at: len(texts[at]))
    batches = (order[first : first + batch_size] for first in range(0, len(order), batch_size))
    answers = [answer for batch in batches for answer in call([texts[at] for at in batch])]
    return [answers[place] for place in np.argsort(order)]


def _within(side: str, found: list, expected: list, tolerance: float) -> str:
    error = float(np.abs(np.subtract(found, expected)).max())
    if not error <= tolerance:
        raise WrongAnswer(f"{side} gave a score that is {error:.3f} from float32's")
    return f"scores within {error:.4f} of float32's"
