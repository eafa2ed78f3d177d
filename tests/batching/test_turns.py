from collections import Counter

import pytest

from busload.batching.turns import Bid, Turns

ANYONE = {"default": 1.0}


def device_time(turns, bids, seconds, calls=3000):
    """Each model's part of the device, when its calls take so many `seconds`."""
    used = Counter()
    for _ in range(calls):
        name = turns.choose(bids)
        turns.charge(name, bids[name], seconds[name], bids)
        used[name] += seconds[name]
    return pytest.approx({name: used[name] / used.total() for name in bids}, abs=0.02)


def test_models_get_equal_time_however_long_their_calls():
    bids = {"quick": Bid(0, ANYONE), "slow": Bid(0, ANYONE)}
    assert device_time(Turns(0.1), bids, {"quick": 0.01, "slow": 0.2}) == {"quick": 0.5, "slow": 0.5}


def test_a_model_that_has_lost_its_requests_goes_first():
    assert Turns(0.1).choose({"busy": Bid(0, ANYONE), "emptied": Bid(3, {})}) == "emptied"


def test_a_lower_lane_keeps_only_its_share():
    bids = {"chat": Bid(0, ANYONE), "bulk": Bid(3, ANYONE)}
    assert device_time(Turns(0.1), bids, {"chat": 0.01, "bulk": 0.2}) == {"chat": 0.9, "bulk": 0.1}


def test_tenants_share_by_weight_however_many_models_they_use():
    bids = {"a": Bid(0, {"small": 1}), "b": Bid(0, {"small": 1}), "c": Bid(0, {"large": 3})}
    shares = device_time(Turns(0.1), bids, dict.fromkeys(bids, 0.01))
    assert shares == {"a": 0.125, "b": 0.125, "c": 0.75}


@pytest.mark.parametrize("tenant", ["default", "another"])
def test_an_idle_model_saves_nothing_up(tenant):
    turns, seconds = Turns(0.1), {"busy": 0.01, "idle": 0.01}
    both = {"busy": Bid(0, ANYONE), "idle": Bid(0, {tenant: 1})}
    device_time(turns, both, seconds)
    device_time(turns, {"busy": both["busy"]}, seconds)
    assert device_time(turns, both, seconds, calls=100) == {"busy": 0.5, "idle": 0.5}
