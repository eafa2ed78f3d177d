"""A labelling job whose rows share an instruction, beside the same rows sent to OpenAI-compatible servers."""

import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

import orjson

from benchmarks.checks import WrongAnswer
from benchmarks.endpoint import Endpoint, Refused
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.ours import start_worker
from benchmarks.plan import Plan, progress
from benchmarks.texts import GENERATOR, manual_words
from busload import generate_file
from busload.producers.jobs.work.forms import LabelForm
from tests.support.processes import Stack

ROWS = 64
WARM_UP_ROWS = 16  # llama.cpp caches a prefix in each of its slots
WORDS = range(10, 42)
CHOICES = ["syntax", "objects", "errors", "other"]
SYSTEM = (
    "You sort passages from the manual of a programming language, so that an editor can file each one in the "
    "right chapter. A passage is about syntax if it says how a statement, an expression or a literal is "
    "written. It is about objects if it describes types, classes, attributes, methods or their values. It is "
    "about errors if it says when an exception is raised, or how one is handled. Anything else is other. A "
    "passage may begin or end in the middle of a sentence, and the number before it means nothing."
)
FORM = LabelForm(CHOICES)
SPELLINGS = FORM.fields["structured_outputs"]["choice"]  # all that the job lets the model say
OURS = "busload"

# Labels some rows, and gives the seconds that it took with the labels in order.
Labeller = Callable[[Sequence[str]], tuple[float, list[str]]]
Constraint = Callable[[Sequence[str]], dict[str, Any]]

# Each server's way to say the same thing. Both ignore the other's.
CONSTRAINTS: dict[str, Constraint] = {
    "structured_outputs": lambda choices: {"structured_outputs": {"choice": list(choices)}},
    "grammar": lambda choices: {"grammar": "root ::= " + " | ".join(map(json.dumps, choices))},
}


def run(plan: Plan) -> list[Table]:
    source = _rows()
    size, warm_up_size = plan.size((ROWS, WARM_UP_ROWS), (4, 1))
    warm_up = [next(source) for _ in range(warm_up_size)]
    rounds = [[next(source) for _ in range(size)] for _ in range(plan.rounds)]
    with Stack(plan.folder) as stack:
        worker = start_worker(stack, generate=GENERATOR)
        sides: dict[str, Labeller] = {OURS: partial(_job, stack, count())}
        for label, url in plan.peers.items():
            if peer := _peer(url, plan.peer_model or GENERATOR):
                sides[label] = peer
        stack.ready(worker)
        labels: dict[str, list[str]] = {side: [] for side in sides}

        def play(side: str) -> float:
            seconds, found = sides[side](rounds[len(labels[side]) // size])
            if len(found) != size or not set(found) <= set(CHOICES):
                raise WrongAnswer(f"{side} did not give each row one of the choices")
            labels[side] += found
            return size / seconds

        for labeller in sides.values():
            labeller(warm_up)
        rates = plan.alternate({side: partial(play, side) for side in sides})
    return [_table(rates, labels, size)]


def _table(rates: dict[str, list[float]], labels: dict[str, list[str]], size: int) -> Table:
    method = (
        f"A round is {size} new rows of {WORDS[0]} to {WORDS[-1]} words, sent all at once, behind an "
        "instruction that every side has seen. busload's is a whole job, from a file to a file, and gives "
        "probabilities; a peer is asked only for labels."
    )
    table = Table.of("Labelling", "rows/s", rates, method)
    for peer in rates.keys() - {OURS}:
        same = sum(theirs == ours for theirs, ours in zip(labels[peer], labels[OURS], strict=True))
        table[peer].note = f"{same} of {len(labels[OURS])} labels equal busload's"
    table.compare_with_peers([(OURS, "vllm", 1.5), (OURS, "llama.cpp-f16", 1.3)])
    return table


def _rows() -> Iterator[str]:
    """Runs of words, each length in turn. They differ in every run, as a peer's cache outlives one."""
    rng, pool = random.Random(), manual_words()
    while True:
        for length in rng.sample(WORDS, len(WORDS)):
            start = rng.randrange(len(pool) - length)
            yield f"{rng.randrange(1000, 10_000)}: {' '.join(pool[start : start + length])}"


def _job(stack: Stack, numbers: Iterator[int], rows: Sequence[str]) -> tuple[float, list[str]]:
    source = stack.folder / f"rows-{next(numbers)}.txt"
    source.write_text("\n".join(rows), encoding="utf-8")
    output = source.with_suffix(".jsonl")
    start = time.perf_counter()
    generate_file(source, output, input_format="text", choices=CHOICES, system=SYSTEM, url=stack.url)
    seconds = time.perf_counter() - start
    return seconds, [orjson.loads(line)["label"] for line in output.read_bytes().splitlines()]


def _peer(url: str, model: str) -> Labeller | None:
    """The server, with the first constraint that makes it say what no model would say unforced."""
    unlikely = ["zqx", "xzq"]
    for name, constraint in CONSTRAINTS.items():
        try:
            _, (label,) = _ask(url, model, constraint(unlikely), [next(_rows())])
        except Refused:
            continue
        if label in unlikely:
            progress(f"{url} takes its constraint as {name}")
            return partial(_ask, url, model, constraint(SPELLINGS))
    progress(f"left out: {url} enforces neither of {', '.join(CONSTRAINTS)}")
    return None


def _ask(url: str, model: str, constraint: dict[str, Any], rows: Sequence[str]) -> tuple[float, list[str]]:
    system = {"role": "system", "content": f"{SYSTEM}\n\n{FORM.instruction}"}
    fields = {"model": model, "temperature": 0, "max_tokens": FORM.fields["max_tokens"], **constraint}
    endpoint = Endpoint(
        f"{url}/chat/completions",
        lambda row: {"messages": [system, {"role": "user", "content": row}], **fields},
    )
    measured = closed_loop(endpoint.connect, iter(rows), clients=len(rows))
    replies = dict(measured.answers)
    answers = (orjson.loads(replies[row])["choices"][0]["message"]["content"] for row in rows)
    return measured.seconds, [answer.lower() for answer in answers]
