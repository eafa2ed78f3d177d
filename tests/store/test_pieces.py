"""A huge message is uploaded in pieces, as attachments are, and only a stub waits in line."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import busload
from busload.kinds.embed import EmbedBody
from busload.producers.session import Session
from busload.producers.submission import Submission
from busload.store import dead_letters, keys, scripts
from busload.store.claims import Update
from busload.store.connection.address import Address
from busload.store.requests import RequestStore
from busload.wire.messages import decode_message
from busload.wire.tenants import Tenant
from tests.support.cheap import vector_of
from tests.support.line import line_on
from tests.support.proxy import Proxy

TEXTS = [f"{n}" + "é," * 200_000 for n in range(3)]


@pytest.fixture
def line(stack):
    with line_on(stack) as line:
        yield line


def blobs_of(stack, request_id):
    return stack.redis.client.keys(f"{keys.BLOB}*:{request_id}")


def test_it_is_answered_as_any_other_and_leaves_nothing_behind(stack, client):
    stack.cheap()
    handle = client.embed(TEXTS, request_id="huge")
    assert np.array_equal(handle.result(60).vectors, [vector_of(text) for text in TEXTS])
    assert client.embed(TEXTS, request_id="huge").status() == "succeeded"
    with pytest.raises(busload.Conflict):
        client.embed(TEXTS[::-1], request_id="huge")
    assert not blobs_of(stack, "huge")
    assert not stack.redis.client.keys(keys.UPLOAD + "*")


def test_it_waits_for_as_long_as_it_must_and_a_cancel_frees_it(stack, line, client):
    handle, redis = client.embed(TEXTS), stack.redis.client
    assert len(redis.lindex(line.queue, 0)) < 100
    assert [redis.ttl(key) for key in (keys.RECORD + handle.id, *blobs_of(stack, handle.id))] == [-1, -1]
    assert handle.cancel()
    assert not blobs_of(stack, handle.id)
    assert line.claim([9, 0, 0, 0]).claims == []


@pytest.mark.parametrize("reason", ["poison", "unreadable"])
def test_it_is_whole_at_every_claim_and_as_a_dead_letter(line, client, reason):
    handle = client.embed(TEXTS)
    while handle.status() == "queued":
        [claim] = line.claim([9, 0, 0, 0]).claims
        message = line.lease.fetch(claim).message
        assert (len(message), decode_message(message).kwargs["input"]) == (claim.size, TEXTS)
        if reason == "poison":
            line.lease.settle([Update(claim, alone=claim.is_suspect)])
            line.lease.reconcile([], blamed=[claim.id])
        else:
            line.lease.settle([Update(claim, state="failed", result=b"{}", unreadable="why")])
    [letter] = dead_letters.read(line.connection)
    assert (letter.reason, letter.message) == (reason, message)


async def test_one_that_is_retained_keeps_its_message_for_as_long_as_its_result(stack, line):
    session, submission = Session(line.connection.address), Submission(EmbedBody(input=TEXTS), note="n")
    await session.submit(submission)
    await session.cancel(submission.id)
    assert decode_message(await session.retained(submission.id)).kwargs["input"] == TEXTS
    await session.forget(submission.id)
    assert (await session.retained(submission.id), blobs_of(stack, submission.id)) == (None, [])
    await session.close()


def test_it_is_sent_again_if_redis_loses_a_piece(stack, line):
    with Proxy(stack.redis.port) as link, busload.Client(link.url) as far, ThreadPoolExecutor() as pool:
        far.embed(TEXTS).cancel()  # loads the scripts
        with link.holding_replies_to(scripts.UPLOAD_MESSAGE.sha.encode()) as uploading:
            sending = pool.submit(far.embed, TEXTS)
            assert uploading.wait(60)
            assert stack.redis.client.delete(*stack.redis.client.keys(keys.UPLOAD + "*")) == 1
        assert sending.result(60).status() == "queued"
    [claim] = line.claim([9, 0, 0, 0]).claims
    assert decode_message(line.lease.fetch(claim).message).kwargs["input"] == TEXTS


async def test_one_whose_sender_gives_up_half_way_leaves_no_piece(stack, line):
    with Proxy(stack.redis.port) as link:
        session = Session(Address.parse(link.url), patience=120)
        await session.submit(Submission(EmbedBody(input=TEXTS)))  # loads the scripts
        with link.holding_replies_to(scripts.UPLOAD_MESSAGE.sha.encode()) as uploading:
            sending = asyncio.create_task(session.submit(Submission(EmbedBody(input=TEXTS))))
            assert await asyncio.to_thread(uploading.wait, 60)
            assert stack.redis.client.keys(keys.UPLOAD + "*")
            sending.cancel()
            await asyncio.wait([sending])
        await session.close()
    assert not stack.redis.client.keys(keys.UPLOAD + "*")


def test_a_full_redis_refuses_it_unless_it_was_accepted_before(stack, line, client):
    client.embed(TEXTS, request_id="early")
    stack.redis.client.config_set("maxmemory", 1)
    with pytest.raises(busload.Overloaded, match="out of memory"):
        client.embed(TEXTS)
    assert client.embed(TEXTS, request_id="early").status() == "queued"
    assert not stack.redis.client.keys(keys.UPLOAD + "*")


async def test_a_nearly_full_redis_accepts_or_refuses_it_whatever_room_is_left(stack, line):
    session, redis, outcomes = Session(line.connection.address), stack.redis.client, set()
    for room in range(100_000, 5_000_000, 200_000):
        redis.config_set("maxmemory", redis.info("memory")["used_memory"] + room)
        try:
            async with asyncio.timeout(30):
                await session.submit(Submission(EmbedBody(input=TEXTS), transient=True))
            outcomes.add("accepted")
        except busload.Overloaded:
            outcomes.add("refused")
    await session.close()
    assert outcomes == {"accepted", "refused"}


async def admit_with_attachments(line, attachments):
    store = RequestStore(line.connection.address, 60)
    admission = Submission(EmbedBody(input=["a bus"])).admission(
        await store.catalog.refresh(), Tenant(name="a")
    )
    admission.attachments = attachments
    await store.admit(admission, watch=False)
    await store.close()
    return admission


async def test_attachments_reach_the_worker_as_they_were_sent(line):
    attachments = [b"\x00\xff", np.random.default_rng(0).bytes(1_200_000)]
    admission = await admit_with_attachments(line, attachments)
    [claim] = line.claim([9, 0, 0, 0]).claims
    fetched = line.lease.fetch(claim)
    assert (claim.is_whole, fetched.message, fetched.attachments) == (False, admission.message, attachments)


async def test_attachments_leave_no_key_when_their_request_ends(stack, line):
    admission = await admit_with_attachments(line, [b"one", b"two"])
    assert len(blobs_of(stack, admission.id)) == 3
    [claim] = line.claim([9, 0, 0, 0]).claims
    line.lease.settle([Update(claim, state="succeeded", result=b"{}")])
    assert blobs_of(stack, admission.id) + stack.redis.client.keys(keys.UPLOAD + "*") == []
