"""Runs in CTranslate2's venv: answers each line of JSON on standard input with a line of JSON."""

import json
import sys
import time
from functools import cache

import ctranslate2


@cache
def generator(replicas: int, threads: int) -> ctranslate2.Generator:
    return ctranslate2.Generator(sys.argv[1], inter_threads=replicas, intra_threads=threads)


def answer(prompts: list[list[str]], lengths: list[int], batch_size: int, **setting: int) -> dict:
    model = generator(**setting)
    answers: list[list[int]] = [[] for _ in prompts]

    def submit(batch: list[int]) -> list:
        def collect(step: ctranslate2.GenerationStepResult) -> bool:
            """True takes a finished answer out of its batch."""
            index = batch[step.batch_id]
            answers[index].append(step.token_id)
            return len(answers[index]) >= lengths[index]

        return model.generate_batch(
            [prompts[index] for index in batch],
            max_length=max(len(prompts[index]) + lengths[index] for index in batch),
            end_token=[],
            include_prompt_in_result=False,
            callback=collect,
            asynchronous=True,
        )

    start = time.perf_counter()
    # It reads a batch's prompts token by token from the end of the shortest, so like lengths go together.
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    batches = [submit(order[first : first + batch_size]) for first in range(0, len(order), batch_size)]
    for results in batches:
        for result in results:
            result.result()
    return {"seconds": time.perf_counter() - start, "answers": answers}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)
