from hypothesis import given
from hypothesis import strategies as st

from busload.batching.grants import Footprint, grant
from busload.batching.placement import Room

CHAT, EMBEDDER = Footprint(800, generates=True), Footprint(100)


def test_a_model_alone_gets_the_whole_budget():
    assert grant(CHAT, [], Room(memory=5000)) == 5000


def test_so_does_one_that_is_only_ever_loaded_alone():
    assert grant(CHAT, [CHAT, EMBEDDER], Room(memory=5000, models=1)) == 5000


def test_generators_split_what_all_the_weights_leave_less_a_margin():
    assert grant(CHAT, [CHAT, EMBEDDER], Room(memory=5000)) == int(800 + (5000 - 800 - 900 * 1.25) * 0.9 / 2)


def test_models_that_take_turns_get_a_cache_of_half_their_weights():
    assert grant(CHAT, [CHAT] * 9, Room(memory=5000)) == 1200


def test_a_cache_leaves_room_for_the_kept_models():
    assert grant(CHAT, [CHAT, Footprint(500, keep=True)], Room(memory=1500)) == 1000


def test_a_kept_models_cache_leaves_room_for_any_other():
    assert grant(Footprint(800, generates=True, keep=True), [EMBEDDER] * 9, Room(memory=1100)) == 1000


@given(st.lists(st.builds(Footprint, st.integers(1, 1000), st.booleans()), max_size=6), st.integers(1, 6))
def test_in_ample_memory_any_that_may_be_loaded_together_fit(models, most):
    room = Room(memory=20_000, models=most)
    sizes = [
        grant(model, models[:at] + models[at + 1 :], room) if model.generates else model.weights
        for at, model in enumerate(models)
    ]
    assert sum(sorted(sizes)[-most:]) <= room.memory
