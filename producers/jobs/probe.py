"""Tells a remote model's weights apart, which its fingerprint cannot, by the vector of a fixed text."""

import base64

import numpy as np

from busload.errors import JobError, RequestFailed
from busload.kinds.embed import EmbedBody
from busload.producers.jobs.sender import BulkSender
from busload.wire.models import ModelInfo

# Stored probes are of this text, so it can never change.
_TEXT = "Le bus 42 leaves Zürich at 07:15; dogs ride free, and 東京 is far."
# A backend's vectors wobble with its batches and its hardware. This distance is a cosine of 0.999.
_TOLERANCE = 0.045


async def take_probe(sender: BulkSender, model: ModelInfo) -> str:
    """The vector in base64, as little-endian float32."""
    body = EmbedBody(input=[_TEXT], encoding_format="base64", fingerprint=model.fingerprint)
    try:
        (item,) = (await sender.result_of(body, model.name))._values()
    except RequestFailed as failure:
        raise JobError(f"{model.name!r} cannot embed a short text: {failure.message}") from None
    return base64.b64encode(item.vector.tobytes()).decode()


async def has_weights(sender: BulkSender, model: ModelInfo, probe: str | None) -> bool:
    """Whether the model still gives this probe, if there is one. One odd vector is no proof of a change."""
    for _ in range(2):
        if probe is None or same_weights(probe, await take_probe(sender, model)):
            return True
    return False


def same_weights(probe: str | None, other: str | None) -> bool:
    """A local model has no probe, and needs none."""
    if probe is None or other is None:
        return probe == other
    ours, theirs = (np.frombuffer(base64.b64decode(each), "<f4") for each in (probe, other))
    if ours.shape != theirs.shape:
        return False
    return bool(np.linalg.norm(ours - theirs) <= _TOLERANCE * np.linalg.norm(ours))
