from tests.compatibility.traffic import lost


def test_a_loss_is_found_at_any_depth_and_an_addition_is_none():
    released = {"kept": [{"a": 1}], "changed": [{"a": 1}], "shortened": [1, 2], "gone": None}
    today = {"kept": [{"a": 1, "b": 2}], "changed": [{"a": 2}], "shortened": [1], "new": 1}
    assert [loss.split()[0] for loss in lost(released, today)] == ["/changed/0/a", "/shortened", "/gone"]
