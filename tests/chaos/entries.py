"""What one caller asked for and first saw, and the check of that against its input."""

from dataclasses import dataclass

from busload.errors import ItemError, RequestCancelled, RequestExpired, RequestFailed
from busload.wire.tenants import DEFAULT_TENANT, scoped_id
from tests.chaos.hosts import MODELS
from tests.support.cheap import answer_of, vector_of

# A bad text, by its first word, and the code of the error that belongs in its slot.
BAD_TEXTS = {"": "empty_input", "!raise": "model_error", "!nan": "not_finite"}


@dataclass(frozen=True, slots=True)
class Outcome:
    state: str
    values: tuple = ()  # for each item, a vector's bytes, a text, or an error's code
    detail: object = None  # a success's timing, which differs between two runs; or a failure's code
    tokens: tuple = (0, 0)  # a success's, of its prompts and of its completions
    signature: tuple = ()  # a success's model and fingerprint


@dataclass(slots=True)
class Entry:
    id: str  # as its tenant knows it. Other tenants use the same for other texts
    model: str
    texts: list[str]
    tenant: str = DEFAULT_TENANT
    tokens: int = 0
    dimensions: int = 8
    priority: int = 0
    expires: float | None = None
    stock: bool = False
    accepted: bool = False
    cancel_answer: bool | None = None
    first: Outcome | None = None
    seconds: float = 0.0  # from before it was sent until `first` was seen

    @property
    def stored_id(self):
        return scoped_id(self.tenant, self.id)

    @property
    def kind(self):
        return MODELS[self.model].kind

    def right_values(self):
        return tuple(BAD_TEXTS.get(text.partition(" ")[0]) or self._value(text) for text in self.texts)

    def _value(self, text):
        if self.kind == "embed":
            return vector_of(self.model + text, self.dimensions).tobytes()
        return answer_of(self.model + text, self.tokens)


async def outcome_of(handle, timeout):
    try:
        result = await handle.result(timeout)
    except RequestCancelled:
        return Outcome("cancelled")
    except RequestExpired:
        return Outcome("expired")
    except RequestFailed as error:
        return Outcome("failed", tuple(item.code for item in error.items), error.code)
    tokens = result.usage.prompt_tokens, result.usage.completion_tokens
    signature = result.model, result.fingerprint
    return Outcome("succeeded", tuple(map(_plain, result.items)), result.timing, tokens, signature)


def _plain(item):
    if isinstance(item, ItemError):
        return item.code
    return item.vector.tobytes() if hasattr(item, "vector") else item.text


def judge(entry):
    """What is wrong with a request's first outcome, if anything."""
    outcome, right = entry.first, entry.right_values()
    if (outcome.state == "cancelled") != bool(entry.cancel_answer):
        return f"is {outcome.state}, and cancel() answered {entry.cancel_answer}"
    if outcome.state == "expired":
        in_time = entry.expires is None or entry.seconds < entry.expires - 0.002
        return "expired before any deadline" if in_time else None
    if outcome.state == "cancelled" or outcome.detail == "poison":
        return None
    if outcome.values != right:
        return f"has the wrong values: {outcome.values} for {entry.texts}"
    if outcome.state == "succeeded" and outcome.signature != (entry.model, entry.model):
        return f"was for {entry.model}, and is signed {outcome.signature}"
    hopeless = all(value in BAD_TEXTS.values() for value in right)
    return None if hopeless == (outcome.state == "failed") else f"is {outcome.state} with {outcome.values}"


def judge_stream(entry, chunks):
    """A stream is its answers, with no gap or repeat: whole after a success, and otherwise a beginning."""
    if [chunk.offset for chunk in chunks] != list(range(1, len(chunks) + 1)):
        return "has a stream with a gap or a repeat"
    for index, right in enumerate(entry.right_values()):
        own = [chunk for chunk in chunks if chunk.index == index]
        text = "".join(chunk.text for chunk in own)
        endings = [c.error.code if c.error else c.finish_reason for c in own if c.error or c.finish_reason]
        bad, whole = right in BAD_TEXTS.values(), entry.first.state == "succeeded"
        answer = answer_of(entry.model + entry.texts[index], entry.tokens)
        if not answer.startswith(text) or (whole and not bad and text != answer):
            return f"has a stream with the wrong text: {text!r}"
        if endings != [right if bad else "length"] and (whole or endings):
            return f"has a stream that ends with {endings}"
    return None
