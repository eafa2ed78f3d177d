"""The generation engine under constraints: what masks cost, and what forced tokens save."""

import json
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from benchmarks.checks import WrongAnswer
from benchmarks.drafts import load_without_drafts
from benchmarks.figures import Table
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompts
from benchmarks.texts import GENERATOR
from busload.kinds.generate import GenerateBody
from busload.workers.engines.protocol import EngineOptions, Item, SavedProgress, StepEngine

FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"},
    "is_member": {"type": "boolean"},
    "plan": {"enum": ["free", "team", "enterprise"]},
}
OBJECT = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
PROSE = r"([a-zA-Z]+[,.]? )*"  # it never forces a token, and its mask changes with every word
NAMES = ("Maria Lopez", "Tom Becker", "Aiko Tanaka", "Samuel Okafor")
CITIES = ("Madrid", "New York", "Kyoto", "Lagos")
PROMPT_TOKENS = 40

FREE, MASKED, OBJECTS = "free", "under a pattern that forces nothing", "five-field objects"
AMONG_FREE, AMONG_OBJECTS = "beside free answers", "beside five-field objects"
STEPS, TOKENS = "model steps", "tokens"


@dataclass
class Answer:
    text: str = ""
    tokens: int = 0
    steps: int = 0
    seconds: float = 0  # from the start of the run to its last token


def run(plan: Plan) -> list[Table]:
    engine = load_without_drafts(EngineOptions(GENERATOR, device="cpu"))
    count = plan.size(AT_A_TIME, 2)
    records = _generate(engine, islice(map(_extraction, product(NAMES, CITIES)), count))
    for record in records:
        if list(json.loads(record.text)) != list(FIELDS):
            raise WrongAnswer(f"{record.text} is not a five-field object")
    counts = {
        STEPS: [sum(r.steps for r in records) / count],
        TOKENS: [sum(r.tokens for r in records) / count],
    }
    note = f"The mean of {count} greedy answers, each of which extracts the fields from a sentence."
    steps = Table.of("A five-field object", "count", counts, note)
    steps.compare(STEPS, TOKENS, 0.5, at_most=True, style="percent")
    return [steps, *_rates(plan, engine, count, round(counts[TOKENS][0]))]


def _rates(plan: Plan, engine: StepEngine, count: int, length: int) -> list[Table]:
    """Every side has new prompts of one length, and answers of at most `length` tokens."""
    source = Prompts()

    def bodies(count: int, **fields: Any) -> list[dict[str, Any]]:
        texts = (source.one(PROMPT_TOKENS, length).text for _ in range(count))
        return [{"prompt": text, "max_tokens": length, "ignore_eos": True, **fields} for text in texts]

    def objects(count: int) -> list[dict[str, Any]]:
        return bodies(count, structured_outputs={"json": OBJECT})

    def masked() -> float:
        answers = _generate(engine, bodies(count, structured_outputs={"regex": PROSE}))
        if not all(re.fullmatch(PROSE + "[a-zA-Z]*[,.]?", a.text) and a.steps >= length for a in answers):
            raise WrongAnswer("an answer left its pattern, or had a forced token")
        return _rate(answers)

    def beside(others: list[dict[str, Any]]) -> float:
        return _rate(_generate(engine, bodies(count // 2) + others)[: count // 2])

    samples = plan.alternate(
        {
            FREE: lambda: _rate(_generate(engine, bodies(count))),
            MASKED: masked,
            OBJECTS: lambda: _rate(_generate(engine, objects(count))),
            AMONG_FREE: lambda: beside(bodies(count // 2)),
            AMONG_OBJECTS: lambda: beside(objects(count // 2)),
        }
    )
    note = f"Greedy, with prompts of {PROMPT_TOKENS} tokens and answers of up to {length}."
    alike = {side: samples[side] for side in (FREE, MASKED, OBJECTS)}
    whole = Table.of(f"{count} answers at a time", "output tokens/s", alike, note)
    whole.compare(MASKED, FREE, 0.9, style="percent")
    whole.compare(OBJECTS, FREE, 0.9, style="percent")
    halves = {side: samples[side] for side in (AMONG_FREE, AMONG_OBJECTS)}
    mixed = Table.of(f"{count // 2} free answers beside as many others", "output tokens/s", halves, note)
    mixed.compare(AMONG_OBJECTS, AMONG_FREE, 0.97, style="percent")
    return [whole, mixed]


def _extraction(person: tuple[str, str]) -> dict[str, Any]:
    name, city = person
    question = (
        f"{name}, {20 + len(name) * len(city) % 50}, lives in {city} and is a member on the team plan. "
        f"Answer in JSON with the keys {', '.join(FIELDS)}."
    )
    messages = [{"role": "user", "content": question}]
    return {"messages": messages, "structured_outputs": {"json": OBJECT}, "max_tokens": 128}


def _rate(answers: Sequence[Answer]) -> float:
    return sum(answer.tokens for answer in answers) / max(answer.seconds for answer in answers)


def _generate(engine: StepEngine, bodies: Iterable[dict[str, Any]]) -> list[Answer]:
    """All of them at once. The time includes preparing them, and so any compiling."""
    start = time.perf_counter()
    answers = []
    for number, fields in enumerate(bodies):
        (item,) = engine.prepare(GenerateBody.parse({"temperature": 0, **fields}))
        if not isinstance(item, Item):
            raise WrongAnswer(f"the engine refused a prompt: {item.message}")
        engine.add(number, item, 0, SavedProgress())
        answers.append(Answer())
    while not all(answer.seconds for answer in answers):
        for delta in engine.step().deltas:
            if delta.error:
                raise WrongAnswer(delta.error.message)
            answer = answers[delta.sequence]
            answer.text += delta.text
            answer.tokens += len(delta.token_ids)
            answer.steps += 1  # on a CPU, every step that samples for an answer reports on it
            answer.seconds = time.perf_counter() - start if delta.finish_reason else 0
    return answers
