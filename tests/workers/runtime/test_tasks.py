"""A user's own function as a batched task."""

import numpy as np
import pytest

import busload
from tests.support import service
from tests.support.stock import stock_celery


@pytest.fixture(scope="module")
def stack(shared_stack):
    names = ("double", "odd_jobs", "mirror")
    for worker in [shared_stack.worker(task=f"{service.__name__}:{name}", wait=False) for name in names]:
        shared_stack.ready(worker)
    return shared_stack


def test_only_inputs_with_one_key_share_a_batch_and_an_exception_fails_its_slot(client):
    handles = {number: client.submit("double", number) for number in (1, 2, 13, 3)}
    assert handles[3].result(60).output == {"twice": 6, "with": [1, 13, 3]}
    with pytest.raises(busload.RequestFailed, match="KeyError: 'thirteen'"):
        handles[13].result(60)
    assert handles[2].cancel()


def test_an_input_that_breaks_the_key_function_fails_alone(client):
    with pytest.raises(busload.RequestFailed, match="key function raised TypeError"):
        client.submit("double", None).result(60)


def test_an_async_task_keeps_one_event_loop(client):
    assert (
        client.submit("odd_jobs", "loop").result(60).output
        == client.submit("odd_jobs", "loop").result(60).output
    )


def test_an_output_that_looks_like_an_error_is_still_an_output(client):
    assert client.submit("odd_jobs", "error").result(60).output == {"error": "just data"}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("skip", "0 outputs for 1 inputs"),
        ("nothing", "returned NoneType"),
        ("a set", "cannot be stored as JSON"),
    ],
)
def test_a_bad_output_is_a_clear_error(client, given, words):
    with pytest.raises(busload.RequestFailed, match=words) as failure:
        client.submit("odd_jobs", given).result(60)
    assert failure.value.code == "bad_output"


def test_an_output_past_the_limit_fails_alone(client):
    flood, other = client.submit("odd_jobs", "a flood"), client.submit("odd_jobs", "a drop")
    with pytest.raises(busload.RequestFailed, match="past the limit of 128 MiB") as failure:
        flood.result(60)
    assert (failure.value.code, other.result(60).output) == ("result_too_large", "a drop")


def test_an_errors_message_is_stored_cut(client, stack):
    with pytest.raises(busload.RequestFailed, match="ValueError: xxx"):
        (handle := client.submit("odd_jobs", "a long complaint")).result(60)
    assert stack.redis.client.strlen(f"celery-task-meta-{handle.id}") < 2**14


def test_stock_celery_calls_a_task_by_its_name(stack):
    with stock_celery(stack.url) as app:
        assert app.send_task("odd_jobs", [7], queue="busload.task.odd_jobs").get(60)["items"] == [
            {"output": 7}
        ]


def test_an_array_comes_back_from_a_task_with_its_dtype_and_shape(client):
    array = np.array([[1, np.nan, 3]], ">f2").T
    np.testing.assert_array_equal(
        client.submit("mirror", array).result(60).output["same"], array, strict=True
    )


def test_stock_celery_sends_and_gets_bytes_and_arrays(stack):
    sent = [b"text", b"\xff", {"__array__": b"\x01\xff", "dtype": "|u1", "shape": [2]}]
    with stock_celery(stack.url) as app:
        kwargs = {"input": sent, "encoding_format": "base64"}
        [item] = app.send_task("mirror", kwargs=kwargs, queue="busload.task.mirror").get(60)["items"]
    assert item["output"] == {"same": sent, "seen": r"[b'text', b'\xff', array([  1, 255], dtype=uint8)]"}


def test_the_function_can_still_be_called_directly():
    assert service.double([4]) == [{"twice": 8, "with": [4]}]


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("nowhere:f", "No module named"),
        ("json", "MODULE:FUNCTION"),
        (f"{service.__name__}:unmarked", "@busload.batched"),
    ],
)
def test_a_task_that_cannot_load_gives_one_line(stack, reference, words):
    done = stack.run("worker", "--task", reference)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert words in done.stderr
