"""Where a reader relies on how a writer lays its bytes out, the two are held together here."""

import orjson
from hypothesis import given
from hypothesis import strategies as st

from busload.producers.submission import REQUEST_ID
from busload.wire.messages import ADMITTED_PATTERN, encode_message
from busload.wire.results import Snapshot, encode_success

texts = st.text() | st.sampled_from(['],"model":', '"items":[', "\\"])


@given(st.lists(st.dictionaries(texts, texts | st.lists(texts))), texts)
def test_a_result_with_raw_items_is_the_same_json_whatever_the_items_hold(items, model):
    snapshot = Snapshot(
        "id", "succeeded", "task", encode_success("id", items, model, {"retry_of": model}), [], None
    )
    raw = snapshot.result_with_raw_items()
    assert isinstance(raw["items"], orjson.Fragment)
    assert orjson.loads(orjson.dumps(raw)) == snapshot.result()


def test_the_scripts_find_any_id_at_the_start_of_a_message(stack):
    request_id = "".join(c for c in map(chr, range(256)) if REQUEST_ID.fullmatch(f"a{c}"))
    message = encode_message(request_id, "0f", "busload.embed", "queue", 0, b"{}", {"traceparent": "x"})
    found = stack.redis.client.eval("return {string.match(ARGV[1], ARGV[2])}", 0, message, ADMITTED_PATTERN)
    assert found == [b"0f", request_id.encode()]
