import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scheduling import Simulation

arrivals = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=12), st.integers(1, 12), st.integers(0, 3)
)
events = st.one_of(arrivals, arrivals, st.sampled_from(["step", "step", "abort", "spoil", "lose a step"]))


@settings(max_examples=300, deadline=None)
@given(
    st.lists(events, min_size=8, max_size=40),
    st.integers(12, 30),
    st.integers(1, 5),
    st.integers(1, 20),
    st.sampled_from([0, 0.1, 0.6]),
    st.sampled_from([0, 1, 7]),
    st.sampled_from([0, 16]),
    st.booleans(),
)
def test_every_sequence_finishes_on_its_own_keys_and_all_blocks_come_back(
    history, blocks, places, tokens, share, forced, rows, has_encoder
):
    run = Simulation(blocks, 2, places, tokens, share, forced, rows, step_cost=1000)
    for event in history:
        if event == "step":
            run.step()
        elif event == "lose a step":
            run.schedule()
        elif isinstance(event, tuple):
            run.add(*event, encoded=has_encoder * (len(event[0]) - 1))
        elif run.ends:
            run.remove(next(iter(run.ends)), corrupt=event == "spoil")
    run.drain()
    assert sorted(run.pool.take(blocks)) == list(range(blocks))


def test_a_long_prompt_runs_in_chunks_beside_those_already_decoding():
    run = Simulation(tokens=10)
    decoding = run.add([1], 9)
    run.step()
    long = run.add(range(20), 1)
    assert [run.step() for _ in range(3)] == [{decoding: 1, long: size} for size in (9, 9, 2)]


def test_an_encoders_prompt_runs_whole_even_if_it_is_longer_than_a_step():
    run = Simulation(tokens=10)
    first, second = (run.add(range(21), 2, encoded=20) for _ in range(2))
    assert [run.step() for _ in range(2)] == [{first: 21}, {first: 1, second: 21}]


def test_a_place_is_filled_in_the_step_after_it_is_left():
    run = Simulation(places=2)
    _, long, late = run.add([1], 1), run.add([2], 5), run.add([3], 5)
    run.step()
    assert run.scheduler.waiting(0) == 1
    assert list(run.step()) == [long, late]
    assert run.scheduler.waiting(0) == 0


def test_an_urgent_sequence_takes_a_bulk_ones_place_without_its_blocks():
    run = Simulation(places=2)
    older, newer = run.add([1], 20, rank=3), run.add([2], 20, rank=3)
    run.step()
    urgent = run.add([3], 2)
    assert set(run.step()) == {urgent, older}
    assert newer.computed == 1
    assert run.scheduler.waiting(3) == 1


def test_a_full_cache_preempts_the_newest_of_the_lowest_rank():
    run = Simulation(blocks=7)
    run.add([1] * 5, 3, rank=3)
    newest = run.add([2] * 5, 3, rank=3)
    run.step()
    run.add([3] * 5, 3, rank=1)
    run.step()
    urgent = run.add([4] * 5, 3)
    assert urgent in run.step()
    assert [sequence for sequence in run.ends if not sequence.blocks] == [newest]


def test_small_prompts_do_not_overtake_one_that_waits_for_blocks():
    run = Simulation(blocks=6)
    first = run.add([1] * 9, 2)
    large, small = run.add([2] * 17, 1), run.add([3], 1)
    assert [list(run.step()) for _ in range(4)] == [[first], [first], [large], [small]]


def test_bulk_prompts_run_in_short_chunks_only_beside_urgent_sequences():
    run = Simulation(tokens=64)
    bulk = run.add(range(200), 1, rank=3)
    assert run.step() == {bulk: 64}
    urgent = run.add([1], 5)
    assert run.step() == {urgent: 1, bulk: 8}


@pytest.mark.parametrize("blocks", [1000, 14], ids=["places are short", "blocks are short"])
@pytest.mark.parametrize("share", [0.1, 0.3])
def test_the_lower_ranks_keep_their_share_under_an_urgent_backlog(blocks, share):
    run = Simulation(blocks=blocks, share=share)
    for number in range(1500):
        for rank in (0, 1, 3):
            if sum(sequence.rank == rank for sequence in run.ends) < 8:
                run.add([number, rank, *range(8)], 10, rank)
        run.step()
    assert share * 0.9 <= 1 - run.served[0] / run.served.total() <= share + 0.1
    # The share buys answers, and is not all spent on computing preempted prompts again.
    assert min(run.answered[1], run.answered[3]) >= 0.3 * share * run.answered.total()


def test_answers_to_one_prompt_compute_it_once_even_when_they_arrive_together():
    run = Simulation()
    sequences = [run.add(range(17), 2) for _ in range(3)]
    run.drain()
    assert [sequence.cached for sequence in sequences] == [0, 16, 16]


@pytest.mark.parametrize(("cache_salt", "cached"), [(b"", 10), (b"another tenant", 0)])
def test_a_prefix_that_ends_inside_a_block_is_shared_to_its_last_token(cache_salt, cached):
    run = Simulation()
    run.add(range(17), 2)
    run.drain()
    second = run.add([*range(10), 99, 99], 2, cache_salt=cache_salt)
    run.drain()
    assert second.cached == cached


def test_a_lower_turn_gets_a_place_at_once_and_the_one_that_it_displaces_loses_nothing():
    run = Simulation()
    first = [run.add([n] * 5, 20, virtual_time=n) for n in range(4)]
    run.step()
    newcomer = run.add([9] * 5, 2, virtual_time=0)
    assert run.step().keys() == {newcomer, *first[:3]}
    run.drain()
    assert run.preemptions == 0


def test_a_spoiled_sequences_blocks_are_not_shared():
    run = Simulation()
    first = run.add(range(17), 5)
    run.step()
    run.remove(first, corrupt=True)
    second = run.add(range(17), 1)
    assert run.step() == {second: 17}
