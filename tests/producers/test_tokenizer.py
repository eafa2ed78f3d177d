import asyncio
import sys
from contextlib import suppress

import pytest

from busload.errors import ConfigurationError, InvalidRequest, UnknownModel
from busload.producers.session import Session
from busload.producers.tokenizer import ServedTokenizer
from busload.store.connection.address import Address
from busload.store.tokenizers import tokenizer_key
from tests.support.cheap import word_tokenizer


async def test_a_workers_tokenizer_reaches_producers_returns_after_a_wipe_and_expires(stack):
    stack.cheap(env={"CHEAP_TOKENIZER": "1"})
    session = Session(Address.parse(stack.url))
    stack.redis.client.flushall()
    model = None
    while model is None:
        with suppress(UnknownModel):
            model = await session.model("embed")
        await asyncio.sleep(0.01)

    first, second = await asyncio.gather(session.tokenizer(model), session.tokenizer(model))
    assert first is second
    assert first.count(["a bus", "é"], first.prompt("query")) == [5, 4]
    assert first.encode(["é bus"])[0].offsets == [(0, 0), (0, 1), (2, 5)]
    assert 0 < stack.redis.client.ttl(tokenizer_key(model)) <= 7 * 86400

    with pytest.raises(InvalidRequest, match="no worker has published a tokenizer for 'cheap'") as refusal:
        await session.tokenizer(model.model_copy(update={"fingerprint": "another"}))
    assert refusal.value.code == "tokenizer_unavailable"
    await session.close()


def test_without_the_library_the_error_names_the_extra(monkeypatch):
    packed = word_tokenizer()
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ConfigurationError, match=r"\[tokenizer\] extra"):
        ServedTokenizer(packed)
