import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from busload.batching.scheduler.blocks import BlockPool
from busload.batching.scheduler.drafter import Drafter
from busload.batching.scheduler.drafts import DraftBudget, DraftPlanner
from busload.batching.scheduler.sequences import SequenceState, TokenChunk
from tests.support.scheduling import Simulation

PASSAGE = list(range(100, 200))
texts = st.lists(st.integers(0, 2), min_size=1, max_size=30)


def copying(tokens):
    return tokens[-1] + 1


def add_copier(run, answer=60, **fields):
    return run.add([*PASSAGE, 100], answer, model=copying, **fields)


def steps_to_drain(run):
    return sum(1 for _ in iter(run.step, {}))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(texts, texts, st.integers(1, 20))
def test_guesses_go_on_from_an_earlier_use_of_the_last_tokens_however_seldom_they_are_asked_for(
    prompt, answer, room
):
    tokens, limit = list(prompt), len(prompt) + len(answer) + room
    often, once = (Drafter(tokens, len(prompt), limit) for _ in range(2))
    for token in answer:
        list(often.guesses())
        tokens.append(token)
    guesses = list(often.guesses())
    assert guesses == list(once.guesses())
    assert len(guesses) < room
    chances = [chance for _, chance in guesses]
    assert chances == sorted(set(chances), reverse=True) and all(0 < chance < 1 for chance in chances)
    if guesses:
        text = bytes(tokens + [token for token, _ in guesses])
        assert text.find(text[len(tokens) - 2 :]) < len(tokens) - 2


def test_the_latest_use_of_the_longest_ngram_is_copied_and_a_copy_keeps_its_place():
    def guess(prompt, answer):
        return next(Drafter(prompt + answer, len(prompt), 99).guesses())[0]

    assert guess([1, 2, 7, 1, 2, 8, 0], [1, 2]) == 8
    assert guess([5, 1, 2, 7, 1, 2, 8, 0], [5, 1, 2]) == 7
    assert guess([4, 6, 5, 1, 2, 7, 5, 1, 2, 8, 0], [4, 6, 5, 1, 2]) == 7


def test_a_guess_reads_only_the_newest_tokens_however_long_the_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, at):
            found = super().__getitem__(at)
            self.reads += len(found) if isinstance(at, slice) else 1
            return found

    tokens = Counted(range(20_000))
    drafter = Drafter(tokens, len(tokens), 10**6)
    assert (tokens.reads, list(drafter.guesses())) == (0, [])
    tokens.reads = 0
    tokens += [5, 6, 7]
    assert next(drafter.guesses())[0] == 8
    assert tokens.reads < 30


def test_an_answer_that_copies_takes_few_steps():
    run = Simulation(rows=16, tokens=256)
    sequence = add_copier(run)
    assert steps_to_drain(run) <= 12
    assert sequence.tokens[-60:] == PASSAGE[1:61]
    assert run.drafted == run.accepted


@pytest.mark.parametrize("step_cost", [11, 64])
def test_drafts_stop_while_guesses_are_wrong_and_start_again_when_they_would_be_right(step_cost):
    def model(tokens):
        """Every third token is new, after a pair that has been seen. Later it copies."""
        if len(tokens) < 400:
            return [1000 + len(tokens), 1, 2][len(tokens) % 3]
        return copying(tokens) if tokens[-1] in PASSAGE else PASSAGE[0]

    run = Simulation(rows=16, tokens=256, step_cost=step_cost)
    sequence = run.add(PASSAGE, 390, model=model)
    while len(sequence.tokens) < 200:
        run.step()
    wasted = run.drafted
    while len(sequence.tokens) < 400:
        run.step()
    assert (run.drafted, run.accepted) == (wasted, 0) and wasted > 0
    assert steps_to_drain(run) < 20


def test_drafts_shrink_as_the_batch_grows_and_a_full_one_has_none():
    drafted = []
    for streams in (1, 4, 16):
        run = Simulation(rows=16, places=16, tokens=2048)
        for number in range(streams):
            add_copier(run, cache_salt=bytes([number]))
        run.drain()
        drafted.append(run.drafted / streams)
    assert drafted[0] > drafted[1] > drafted[2] == 0


def test_a_long_context_makes_drafts_shorter():
    def drafted(context):
        tokens = [*range(-context, 0), *PASSAGE, *PASSAGE[:5]]
        drafter = Drafter(tokens, len(tokens) - 5, 10**6)
        sequence = SequenceState(0, 0, tokens, prompt_length=len(tokens) - 5, drafter=drafter)
        planner = DraftPlanner(BlockPool(9, 4096), DraftBudget(16, 11))
        extended = planner.extend([TokenChunk(sequence, len(tokens) - 1, len(tokens))], 256)
        return sum(len(chunk.draft) for chunk in extended)

    assert drafted(0) > drafted(8000) > 0


def test_a_lower_rank_has_no_drafts_while_an_urgent_answer_runs():
    run = Simulation(rows=16, tokens=256)
    add_copier(run, rank=3, answer=90)
    run.step()
    urgent = run.add([1], 20, model=copying)
    while urgent in run.ends:
        run.step()
    assert run.drafted == 0
    run.drain()
    assert run.accepted > 50


def test_a_draft_takes_only_free_blocks():
    run = Simulation(blocks=29, places=1, tokens=256, share=0, rows=16, step_cost=1000)
    paused = run.add([1] * 3, 5, rank=3)
    run.step()
    # It copies until the pool is nearly full, so that a longer draft would need the other's block.
    copier = run.add([*PASSAGE, 100], 15, model=lambda tokens: copying(tokens) if len(tokens) < 110 else 0)
    while len(copier.tokens) <= 110:
        run.step()
    assert run.drafted > run.accepted > 0
    assert (run.preemptions, paused.computed) == (0, 3)
