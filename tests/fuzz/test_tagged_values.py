"""Bytes and arrays in a task's JSON: they come back as they were, and a forged tag is only ever refused."""

from dataclasses import dataclass

import kombu.utils.json
import numpy as np
import orjson
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from busload import InvalidRequest, ItemError, RequestTooLarge
from busload.kinds import KINDS
from busload.kinds.task import TaskBody, pack_input
from busload.producers.submission import Submission
from busload.store.migration.records import convert_message
from busload.wire.json_writer import write_json
from busload.wire.messages import decode_message, encode_message
from busload.wire.tagged import unpack
from tests.fuzz.fuzzing import altered, fuzz

TASK = KINDS["task"]
BYTES = {"__type__": "base64", "__value__": "AACAPw=="}
ARRAY = {"__array__": BYTES, "dtype": "<f4", "shape": [1]}
LOOKALIKES = [BYTES, ARRAY, {"__type__": "bytes", "__value__": 1}, {"__dict__": [["a", BYTES]]}]
DTYPE_PARTS = [
    ["", "<", ">", "(2,)"],
    ["f", "u", "U", "S", "V", "O", "T", "M", "float", "object"],
    ["", "0", "1", "4", "8", "32", "9999999", "99999999999"],
    ["", "", "[s]", "[0s]", "[s/0]", ",f4"],
]

dtypes = arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.unicode_string_dtypes()
views = st.sampled_from([np.asarray, np.transpose, lambda array: array[::-2] if array.ndim else array])
shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
any_array = st.builds(lambda view, array: view(array), views, arrays.arrays(dtypes, shapes))
keys = st.sampled_from(["a", "__type__", "__value__", "__array__", "dtype", "shape", "__dict__"])
values = st.recursive(
    any_array | st.binary() | st.sampled_from([None, 1, 0.5, "base64", *LOOKALIKES]),
    lambda members: st.lists(members, max_size=3) | st.dictionaries(keys, members, max_size=3),
    max_leaves=5,
)


def exactly(value):
    """Something that `==` can compare, down to an array's bits."""
    if isinstance(value, np.ndarray):
        return "array", value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: exactly(member) for key, member in value.items()}
    return [exactly(member) for member in value] if isinstance(value, list) else value


def received(packed):
    kwargs = Submission(TaskBody.parse({"input": packed})).kwargs
    return unpack(decode_message(encode_message("id", "", "t", "q", 0, kwargs, {})).body(TaskBody).input)


def stored(output, encoding_format="base64"):
    return write_json(TASK.encode_item(TaskBody(encoding_format=encoding_format), output, 1, False))


@fuzz(value=values)
def test_a_value_that_a_task_hands_back_is_as_it_was_sent(value):
    returned = TASK.decode_item(orjson.loads(stored(received(pack_input(value)))))
    assert exactly(returned) == exactly(value)


@fuzz(tag=altered(st.sampled_from([[BYTES], [ARRAY], [{"__dict__": [["a", ARRAY]]}]])))
def test_a_damaged_tag_is_read_or_refused(tag):
    try:
        body = TaskBody.parse({"input": tag})
    except InvalidRequest as refusal:
        assert refusal.param == "input"
    else:
        unpack(body.input)


@fuzz(
    dtype=st.tuples(*map(st.sampled_from, DTYPE_PARTS)).map("".join),
    shape=st.lists(st.sampled_from([0, 1, 4, -1, 2**24, 2**32, 2**62]), max_size=4),
    data=st.sampled_from(["", "AACAPw=="]),
)
def test_a_forged_array_is_refused_or_holds_only_the_bytes_that_were_sent(dtype, shape, data):
    tag = {"__array__": BYTES | {"__value__": data}, "dtype": dtype, "shape": shape}
    try:
        array = received(tag)
    except InvalidRequest as refusal:
        assert refusal.param == "input"
    else:
        assert (array.nbytes <= 4, array.dtype.hasobject) == (True, False)


@pytest.mark.parametrize(
    ("forged", "words"),
    [
        ({"shape": [2**40]}, "takes 4,398,046,511,104 bytes, but it has 4"),
        ({"shape": [2**40, 0], "__array__": BYTES | {"__value__": ""}}, "an empty array's other lengths"),
        ({"shape": [-1]}, "shape must be a list"),
        ({"dtype": "O"}, "must hold numbers"),
        ({"dtype": "(1000,1000)f4"}, "must hold numbers"),
        ({"__array__": "AACAPw=="}, "must be bytes"),
        ({"__array__": BYTES | {"__value__": "AACA\nPw=="}}, "must be base64"),
    ],
)
def test_a_refusal_says_what_is_wrong_with_the_tag(forged, words):
    with pytest.raises(InvalidRequest, match=words):
        TaskBody.parse({"input": ARRAY | forged})


UNFIT = {
    "not object": np.array([{}]),
    "not records": np.zeros(1, "f4,i2"),
    "lose its mask": np.ma.array([1], mask=True),
}


@pytest.mark.parametrize("words", UNFIT)
def test_an_unfit_array_is_refused_as_an_input(words):
    with pytest.raises(InvalidRequest, match=words):
        pack_input({"nested": [UNFIT[words]]})


@pytest.mark.parametrize("words", UNFIT)
def test_an_unfit_array_fails_as_an_output(words):
    with pytest.raises(ItemError, match=words):
        stored({"nested": [UNFIT[words]]})


@pytest.mark.parametrize("write", [pack_input, stored])
def test_a_view_that_stands_for_terabytes_is_refused_before_it_is_copied(write):
    with pytest.raises(RequestTooLarge, match="past the limit"):
        write(np.broadcast_to(0.0, 2**40))


@pytest.mark.parametrize("value", [bytes(2**20), np.arange(2**17).reshape(2, -1).T], ids=["bytes", "array"])
def test_an_output_that_is_written_in_pieces_arrives_whole(value):
    assert exactly(TASK.decode_item(orjson.loads(stored([value])))) == exactly([value])


def test_a_dataclass_may_hold_bytes():
    @dataclass
    class Picture:
        png: bytes

    assert received(pack_input(Picture(b"\xff"))) == {"png": b"\xff"}


@pytest.mark.parametrize(
    "array",
    [np.eye(2, 3, dtype=">f4").T, np.array(2.5), np.ones(2, np.float16), np.array(["a"]), np.zeros((2, 0))],
    ids=repr,
)
def test_an_output_array_is_a_list_unless_base64_is_asked_for(array):
    assert orjson.loads(stored(array, "float")) == {"output": array.tolist()}


def test_kombu_reads_an_output_with_bytes_an_array_and_a_lookalike():
    slot = kombu.utils.json.loads(stored([b"\xff", np.array([1], "u1"), {"__dict__": 1}]))
    array = {"__array__": b"\x01", "dtype": "|u1", "shape": [1]}
    assert slot["output"] == [b"\xff", array, {"__dict__": [["__dict__", 1]]}]


def test_a_lookalike_that_an_earlier_release_stored_as_an_output_is_unchanged():
    assert TASK.decode_item({"output": LOOKALIKES}) == LOOKALIKES


def test_a_lookalike_that_an_earlier_release_queued_as_an_input_is_unchanged():
    kwargs = orjson.dumps({"input": LOOKALIKES})
    old = encode_message("id", "", "mine", "busload.task.mine", 0, kwargs, {})
    assert unpack(decode_message(convert_message(old, "")).body(TaskBody).input) == LOOKALIKES


def test_a_repeat_is_the_same_request_in_either_encoding_format():
    plain, tagged = TaskBody(input=1), TaskBody(input=1, encoding_format="base64")
    assert Submission(plain).digest == Submission(tagged).digest
