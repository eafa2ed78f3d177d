import math
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from busload.batching.placement import NEWS_SECONDS, PATIENCE, SHORTEST_TURN, TURN, Move, Placement, Room
from tests.support.simulated_hosts import TICK, Fleet, Model, Request

ENDLESS = 10**9  # tokens


def models(names, **facts):
    return [Model(name, **facts) for name in names]


def steady(model, every, start, end, **facts):
    return [Request(model, start + every * n, **facts) for n in range(int((end - start) / every))]


def loaded_after(fleet, start):
    return [name for at, name in fleet.loads if at >= start]


@st.composite
def fleets(draw):
    """Up to five models on one or two workers, and traffic in which some backlogs never end."""
    sizes, seconds = st.integers(1, 12), st.sampled_from([0.25, 0.3])
    listed = [Model(name, draw(sizes), draw(seconds)) for name in "abcde"[: draw(st.integers(2, 5))]]
    room = Room(draw(st.integers(4, 20)), draw(st.integers(1, 4)), draw(st.sampled_from([0.1, math.inf])))
    requests = st.builds(
        Request,
        model=st.sampled_from([model.name for model in listed]),
        arrived=st.floats(0, 5),
        tokens=st.sampled_from([1, 500, ENDLESS]),
        lane=st.integers(0, 3),
        deadline=st.floats(0, 30) | st.just(math.inf),
    )
    fleet = Fleet(listed, room, workers=draw(st.integers(1, 2)))
    return fleet, listed, room, draw(st.lists(requests, min_size=3, max_size=12))


@settings(max_examples=30)
@given(fleets(), st.booleans())
def test_what_is_loaded_fits_the_room_or_is_alone(case, known):
    fleet, listed, room, requests = case
    fleet = Fleet(listed, room, len(fleet.hosts), known)

    def check():
        for names in fleet.loaded:
            size = sum(model.size for model in listed if model.name in names)
            assert len(names) <= 1 or (size <= room.memory and len(names) <= room.models)

    fleet.run(10, requests, check)


@settings(max_examples=20)
@given(fleets())
def test_no_model_waits_longer_than_the_bound(case):
    fleet, listed, _, requests = case
    load = max(model.load_seconds for model in listed) + TICK
    bound = (PATIENCE + (TURN + 1) * len(listed)) * load + NEWS_SECONDS * len(fleet.hosts)
    content_at = {}

    def check():
        for name, lanes in fleet.queues.items():
            if not any(lanes.values()) or any(name in names for names in fleet.loaded):
                content_at[name] = fleet.now
            assert fleet.now - content_at.setdefault(name, fleet.now) <= bound

    fleet.run(bound + 10, requests, check)


@settings(max_examples=30)
@given(fleets())
def test_a_model_with_work_is_served_for_longer_than_it_took_to_load(case):
    fleet, *_, requests = case
    before = [dict(host.candidates) for host in fleet.hosts]

    def check():
        for host, seen in zip(fleet.hosts, before, strict=True):
            for name, model in host.candidates.items():
                if seen[name].state == "loaded" and model.state == "unloaded" and model.waiting:
                    assert model.since - seen[name].since >= SHORTEST_TURN * model.load_seconds
            seen.update(host.candidates)

    fleet.run(10, requests, check)


def test_a_bulk_job_is_loaded_though_urgent_backlogs_never_end():
    bulk = Request("e", 5, lane=3)
    Fleet(models("abcde"), Room(models=1)).run(100, [bulk, *(Request(name, 0, ENDLESS) for name in "abcd")])
    assert 30 < bulk.began < 5 + PATIENCE + TURN + 3


def test_two_backlogs_spend_a_fifth_of_the_time_on_loads():
    fleet = Fleet(models("ab"), Room(models=1)).run(100, [Request(name, 0, ENDLESS) for name in "ab"])
    assert len(fleet.loads) == 100 / (TURN + 1)


def test_a_request_for_an_unloaded_model_evicts_an_idle_one_at_once():
    fleet = Fleet(models("ab"), Room(models=1)).run(10, [Request("a", 4), Request("b", 5)])
    assert fleet.loads == [(0, "a"), (5, "b")]


def test_a_hot_model_outlasts_a_colder_one_that_was_used_later():
    requests = [*steady("a", 0.1, 0, 20), Request("b", 22), Request("c", 23)]
    assert Fleet(models("abc"), Room(models=2)).run(25, requests).loaded == [{"a", "c"}]


def test_an_idle_model_goes_before_a_busy_one():
    requests = [*steady("a", 0.1, 0, 20), Request("b", 0, ENDLESS, lane=3), Request("c", 30)]
    assert Fleet(models("abc"), Room(models=2)).run(30.5, requests).loaded == [{"b", "c"}]


def test_of_two_idle_models_the_quicker_to_load_goes():
    listed = [Model("quick"), Model("slow", load_seconds=5), Model("c")]
    requests = [*steady("quick", 0.5, 10, 20), *steady("slow", 0.5, 10, 20), Request("c", 25)]
    assert Fleet(listed, Room(models=2)).run(26, requests).loaded == [{"slow", "c"}]


def first_of(*requests):
    """Which model loads first, of those whose requests come while another is loading."""
    return loaded_after(Fleet(models("abc"), Room(models=1)).run(5, requests), 0.1)[0]


def test_the_older_backlog_loads_first():
    assert first_of(Request("b", 0.5), Request("c", 0.2)) == "c"


def test_a_more_urgent_lane_loads_first():
    assert first_of(Request("b", 0.2, lane=3), Request("c", 0.5)) == "c"


def test_a_larger_backlog_loads_first():
    assert first_of(Request("b", 0.2), Request("c", 0.5, tokens=5000)) == "c"


def test_a_near_deadline_loads_first():
    assert first_of(Request("b", 0.2), Request("c", 0.5, lane=3, deadline=4)) == "c"


def test_a_deadline_that_no_load_can_meet_does_not():
    assert first_of(Request("b", 0.2), Request("c", 0.5, deadline=1.5)) == "b"


def test_free_room_is_filled_with_kept_models_and_then_in_listed_order():
    fleet = Fleet([*models("abc"), Model("kept", keep=True)], Room(models=3)).run(10)
    assert loaded_after(fleet, 0) == ["kept", "a", "b"]


def test_a_kept_model_is_never_unloaded():
    fleet = Fleet([Model("kept", keep=True), *models("ab")], Room(models=2, idle_unload=1))
    fleet.run(30, [Request(name, 0, ENDLESS) for name in "ab"])
    assert loaded_after(fleet, 0)[:4] == ["kept", "a", "b", "a"]
    assert all(name != "kept" for name in loaded_after(fleet, 0.1))


def test_a_model_that_cannot_fit_beside_the_kept_ones_holds_up_no_other():
    listed = [Model("kept", keep=True), Model("a"), Model("huge", size=9), Model("b")]
    fleet = Fleet(listed, Room(memory=2)).run(10, [Request("huge", 0), Request("b", 5)])
    assert fleet.loaded == [{"kept", "b"}]


def test_no_more_are_evicted_than_must_be():
    listed = [Model("small"), Model("large", size=4), Model("new", size=4)]
    fleet = Fleet(listed, Room(memory=5)).run(10, [Request("large", 4), Request("new", 5)])
    assert loaded_after(fleet, 5) == ["new"]


def test_an_idle_model_stays_unloaded_until_its_next_request():
    fleet = Fleet(models("a"), Room(idle_unload=3), known=False).run(30, [Request("a", 20)])
    assert (fleet.loads, fleet.loaded) == ([(0, "a"), (20, "a")], [set()])


def test_a_model_that_was_unloaded_by_order_is_not_loaded_ahead():
    model = Fleet(models("a"), Room()).hosts[0].candidates["a"]
    assert Placement(Room()).next_move([replace(model, dismissed=True)], 0) == Move()


def test_a_model_that_proves_too_large_evicts_another():
    a, b = Fleet(models("ab"), Room(memory=2)).run(5).hosts[0].candidates.values()
    assert Placement(Room(memory=2)).next_move([a, replace(b, size=2)], 5) == Move(None, ("a",))


def test_every_model_gets_one_first_load_without_evicting_one_in_use():
    fleet = Fleet(models("abcde"), Room(models=2), known=False).run(60, steady("a", 5, 0, 60))
    assert loaded_after(fleet, 0) == list("abcde")


def test_workers_that_start_together_spread_the_models():
    fleet = Fleet(models("abcdef"), Room(models=2), workers=3).run(10)
    assert set.union(*fleet.loaded) == set("abcdef")


def test_one_request_makes_one_worker_load():
    fleet = Fleet(models("abcd"), Room(models=1), workers=3).run(20, [Request("d", 10)])
    assert loaded_after(fleet, 10) == ["d"]


def test_a_hot_model_gains_replicas_in_place_of_idle_models():
    fleet = Fleet(models("abc"), Room(models=1), workers=3).run(30, [Request("a", 5, ENDLESS)])
    assert fleet.loaded == [{"a"}] * 3


def test_a_replica_never_evicts_the_only_copy_of_a_busy_model():
    fleet = Fleet(models("ab"), Room(models=1), workers=2).run(
        60, [Request(name, 5, ENDLESS) for name in "ab"]
    )
    assert loaded_after(fleet, 5) == []


def test_a_replica_gives_way_before_an_only_copy():
    requests = [Request("a", 5, ENDLESS), *steady("b", 0.1, 20, 60)]
    fleet = Fleet(models("ab"), Room(models=1), workers=2).run(60, requests)
    assert loaded_after(fleet, 20) == ["b"]


def test_two_steady_streams_take_turns_rather_than_swap_in_every_lull():
    fleet = Fleet(models("ab"), Room(models=1)).run(20, steady("a", 0.3, 0, 20) + steady("b", 0.3, 0, 20))
    fleet.run(120, steady("a", 0.3, 20, 120) + steady("b", 0.3, 20, 120))
    assert len(loaded_after(fleet, 20)) <= 100 / (TURN + 1)
