"""Time to the first token behind a 512-token system prompt, when it is cached and when it is new."""

from statistics import median

from benchmarks.callers import Queue
from benchmarks.checks import WrongAnswer
from benchmarks.figures import Table
from benchmarks.load import closed_loop
from benchmarks.ours import start_worker
from benchmarks.plan import Plan
from benchmarks.prompts import Prompt, Prompts, check_lengths
from benchmarks.texts import GENERATOR
from tests.support.processes import Stack

SYSTEM_TOKENS = 512
QUESTION_TOKENS = 32

SHARED, NEW = "shared system prompt", "new system prompt"


def run(plan: Plan) -> list[Table]:
    source = Prompts()
    shared = source.one(SYSTEM_TOKENS, 0)
    with Stack(plan.folder) as stack:
        stack.ready(start_worker(stack, generate=GENERATOR))
        queue = Queue(stack.url, GENERATOR)

        def first_token_ms(system: Prompt, *, cached: bool) -> float:
            question = source.one(QUESTION_TOKENS, 2)
            prompt = Prompt(f"{system.text}\n{question.text}", (), question.answer_tokens)
            measured = closed_loop(queue.generate, iter([prompt]), clients=1)
            ((_, stream),) = measured.answers
            check_lengths("busload", [prompt], [len(stream.tokens)])
            if cached != (stream.cached_tokens > 0):
                raise WrongAnswer(f"a {SHARED if cached else NEW} had {stream.cached_tokens} cached tokens")
            return 1000 * (stream.times[0] - measured.starts[0])

        first_token_ms(shared, cached=False)
        asks = range(plan.size(3, 1))
        samples = plan.alternate(
            {
                SHARED: lambda: median(first_token_ms(shared, cached=True) for _ in asks),
                NEW: lambda: median(first_token_ms(source.one(SYSTEM_TOKENS, 0), cached=False) for _ in asks),
            }
        )
    note = f"{SYSTEM_TOKENS} tokens of system prompt and a new question of {QUESTION_TOKENS}, when idle."
    table = Table.of("Time to the first token", "ms", samples, note)
    table.compare(SHARED, NEW, 1 / 3, at_most=True)
    return [table]
