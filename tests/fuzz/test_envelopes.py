"""Anyone with the Redis URL can push anything onto a lane, and both the scripts and a worker then read it."""

import json
import re
from base64 import b64encode
from contextlib import closing, suppress

import pytest
from hypothesis import strategies as st

from busload.errors import InvalidRequest
from busload.kinds import KINDS
from busload.store import keys
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from busload.store.leases import Lease
from busload.wire.messages import ADMITTED_PATTERN, UnreadableMessage, decode_message, encode_message
from busload.wire.models import queue_name
from tests.fuzz.fuzzing import ODD_TEXTS, altered, fuzz, spliced

QUEUE = queue_name("embed", "m")
SECRET = "confidential"
KWARGS = [
    {"input": [SECRET], "dimensions": 8, "truncate": True},
    {"query": SECRET, "documents": [SECRET], "top_n": 1},
    {"prompt": SECRET, "max_tokens": 5, "n": 2, "stop": ["."], "seed": 1, "temperature": 0.5},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": SECRET}]}], "logprobs": 1},
]
TIMES = [None, "2030-01-02T03:04:05+01:00", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.999999"]
SYNTAX = [b'"', b"\\", b"\\u", b"\\ud83d", b"{", b"}", b",", b"=", b"\0", b"\xff", b"NaN", b"[" * 2000]


def stock(request_id, body=([], KWARGS[0], {}), **headers):
    """An envelope as Celery's `send_task` makes it."""
    return {
        "body": b64encode(json.dumps(body).encode()).decode(),
        "content-type": "application/json",
        "headers": {"task": "busload.embed", "id": request_id, **headers},
        "properties": {"body_encoding": "base64", "priority": 0},
    }


texts = st.lists(st.sampled_from(ODD_TEXTS) | st.text("a1-\\u/ ", max_size=4), max_size=3).map("".join)
bodies = altered(st.sampled_from(KWARGS).map(lambda kwargs: [[], kwargs, {"chain": None}]))
times = st.sampled_from(TIMES)
envelopes = st.builds(stock, st.just("an-id") | texts, bodies, kwargsrepr=texts, eta=times, expires=times)
ours = st.just(encode_message("an-id", "d", "busload.embed", QUEUE, 0, json.dumps(KWARGS[0]).encode(), {}))
sound = envelopes.map(lambda envelope: json.dumps(envelope).encode())
messages = sound | altered(envelopes).map(lambda e: json.dumps(e).encode()) | spliced(sound | ours, SYNTAX)


def looks_admitted(raw):
    """Such a message has no record here, like one whose request ended long ago, so a claim drops it."""
    return re.match(ADMITTED_PATTERN.encode(), raw)


@pytest.fixture(scope="module")
def claimed_id(shared_stack):
    """Push a message and claim it. Returns the id that the scripts gave it, or None for a dead letter."""
    redis = shared_stack.redis.client

    def claimed_id(raw):
        redis.pipeline().flushdb().hset(keys.CATALOG, keys.GENERATION, "g").lpush(QUEUE, raw).execute()
        lease = Lease(connection, "owner", 60, 60)
        claims = lease.claim(QUEUE, "g", [1, 0, 0, 0]).claims
        messages = [claim.message or lease.fetch(claim).message for claim in claims]
        assert messages == ([] if redis.exists(keys.DEAD) or looks_admitted(raw) else [raw])
        return claims[0].id if claims else None

    with closing(Connection(Address.parse(shared_stack.url), timeout=60)) as connection:
        yield claimed_id


@fuzz(raw=messages)
def test_a_worker_reads_any_message_or_refuses_it_without_quoting_it(raw):
    def refusal(read, *arguments):
        try:
            read(*arguments)
        except InvalidRequest as error:
            return error.message
        return ""

    refusals = [refusal(decode_message, raw)]
    if not refusals[0]:
        message = decode_message(raw)
        refusals += [refusal(message.time, header) for header in ("eta", "expires")]
        refusals += [refusal(message.body, kind.body) for kind in KINDS.values()]
    assert SECRET.encode() not in " ".join(refusals).encode()


@fuzz(raw=messages)
def test_any_message_is_claimed_under_the_id_that_a_worker_reads_or_else_is_a_dead_letter(claimed_id, raw):
    found = claimed_id(raw)
    with suppress(UnreadableMessage):
        written = decode_message(raw).headers.get("id")
        is_printable = isinstance(written, str) and re.fullmatch("[ -~]{1,256}", written)
        assert found == (written if is_printable and not looks_admitted(raw) else None)


@pytest.mark.parametrize("kwargsrepr", ["", "\ud83d"], ids=ascii)
@pytest.mark.parametrize(("written", "found"), [("\ud83d", None), ("\\ud83d", "\\ud83d")], ids=ascii)
def test_mending_half_a_surrogate_pair_never_gives_a_message_another_id(
    claimed_id, kwargsrepr, written, found
):
    assert claimed_id(json.dumps(stock(written, kwargsrepr=kwargsrepr)).encode()) == found
