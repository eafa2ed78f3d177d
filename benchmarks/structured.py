"""The generation engine under constraints: what masks cost, and what forced tokens save."""

import json
import re
from collections.abc import Sequence
from itertools import islice, product
from typing import Any

from benchmarks.checks import WrongAnswer
from benchmarks.figures import Table
from benchmarks.in_process import Answer, generate_all, load_without_drafts
from benchmarks.machine import DEVICE
from benchmarks.plan import Plan
from benchmarks.prompts import AT_A_TIME, Prompts
from benchmarks.texts import GENERATOR
from busload.workers.engines.protocol import EngineOptions, StepEngine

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


def run(plan: Plan) -> list[Table]:
    engine = load_without_drafts(EngineOptions(GENERATOR, device=DEVICE))
    count = plan.size(AT_A_TIME, 2)
    records = generate_all(engine, islice(map(_extraction, product(NAMES, CITIES)), count))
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
        answers = generate_all(engine, bodies(count, structured_outputs={"regex": PROSE}))
        if not all(re.fullmatch(PROSE + "[a-zA-Z]*[,.]?", a.text) and a.steps >= length for a in answers):
            raise WrongAnswer("an answer left its pattern, or had a forced token")
        return _rate(answers)

    def beside(others: list[dict[str, Any]]) -> float:
        return _rate(generate_all(engine, bodies(count // 2) + others)[: count // 2])

    samples = plan.alternate(
        {
            FREE: lambda: _rate(generate_all(engine, bodies(count))),
            MASKED: masked,
            OBJECTS: lambda: _rate(generate_all(engine, objects(count))),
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
