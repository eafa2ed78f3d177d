"""POST /tokenize, by the tokenizer that the model's workers published. No worker is called."""

import asyncio
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from pydantic import BaseModel, RootModel

from busload.errors import RequestTooLarge
from busload.producers.gateway.http.payloads import encode, turn
from busload.producers.gateway.tei.bodies import TokenizeRequest
from busload.producers.tokenizer import ServedTokenizer
from busload.wire.results import Json
from busload.wire.shares import Pool

# A byte can be a token, and a token takes some 70 bytes in the reply.
MAX_TOKENIZE_BYTES = 2**20
# The tokenizer holds some 500 bytes for each token of the text that it is working on.
MAX_TOKENIZE_TEXT_BYTES = 256 * 2**10
_SMALL_BYTES = 16 * 2**10
_SMALL_TEXTS = 64
# Encoding a reply holds the GIL, so it is done this many tokens at a time.
_SLICE_TOKENS = 2048

# A tenant runs one call of each size at a time, which bounds their memory and leaves other threads free.
_small_calls, _large_calls = Pool[object](2), Pool[object](2)


class TeiToken(BaseModel):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class TeiTokenizeReply(RootModel[list[list[TeiToken]]]): ...


async def tokenize(tokenizer: ServedTokenizer, request: TokenizeRequest) -> bytes:
    """The reply, in JSON."""
    prompt = tokenizer.prompt(request.prompt_name)
    sizes = [len(prompt.encode()) + len(text.encode()) for text in request.inputs]
    size, longest = sum(sizes), max(sizes)
    if longest > MAX_TOKENIZE_TEXT_BYTES:
        param = f"inputs[{sizes.index(longest)}]"
        message = f"{param} has {longest:,} bytes; /tokenize takes {MAX_TOKENIZE_TEXT_BYTES:,} a text"
        raise RequestTooLarge(message, param=param)
    if size > MAX_TOKENIZE_BYTES:
        message = f"inputs has {size:,} bytes of text; /tokenize takes {MAX_TOKENIZE_BYTES:,} a call"
        raise RequestTooLarge(message, param="inputs")

    def reply() -> bytes:
        special = request.add_special_tokens
        return b"[%b]" % b",".join(_listing(tokenizer, prompt + text, special) for text in request.inputs)

    is_small = size <= _SMALL_BYTES and len(request.inputs) <= _SMALL_TEXTS
    async with turn(_small_calls if is_small else _large_calls):
        return await asyncio.to_thread(reply)


def _listing(tokenizer: ServedTokenizer, text: str, add_special_tokens: bool) -> bytes:
    tokens = _tokens(tokenizer, text, add_special_tokens)
    slices = iter(lambda: list(islice(tokens, _SLICE_TOKENS)), [])
    return b"[%b]" % b",".join(encode(some)[1:-1] for some in slices)


def _tokens(tokenizer: ServedTokenizer, text: str, add_special_tokens: bool) -> Iterator[Json]:
    """As in TEI, `start` and `stop` count the bytes of UTF-8."""
    (encoding,) = tokenizer.encode([text], add_special_tokens=add_special_tokens)
    in_bytes = range(len(text) + 1) if text.isascii() else _byte_offsets(text)
    for place, (number, special) in enumerate(zip(encoding.ids, encoding.special_tokens_mask, strict=True)):
        if special:
            spelling, start, stop = tokenizer.spelling(number), None, None
        else:
            span: Any = encoding.token_to_chars(place)  # `offsets` would hold the GIL for all of them
            spelling, start, stop = text[span[0] : span[1]], in_bytes[span[0]], in_bytes[span[1]]
        yield {"id": number, "text": spelling, "special": bool(special), "start": start, "stop": stop}


def _byte_offsets(text: str) -> Sequence[int]:
    return array("I", accumulate((len(character.encode()) for character in text), initial=0))
