"""A model keeps its fingerprint from one version to the next, or no job could resume across them."""

import pytest

from tests.compatibility.releases import latest_release_only

pytestmark = [pytest.mark.slow, latest_release_only]

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
BODIES = {"embed": ["a bus"], "generate": ["The bus"], "rerank": ["bus", ["a bus"]]}


@pytest.mark.parametrize(("kind", "dtype"), [*((kind, "float32") for kind in MODELS), ("embed", "int8")])
def test_a_real_model_has_the_fingerprint_that_the_release_gave_it(stack, old, client, kind, dtype):
    options = {kind: MODELS[kind], "dtype": dtype, "device": "cpu", "threads": 1, "wait": False}
    workers = {
        "released": old.worker(name="released", **options),
        "today": stack.worker(name="today", **options),
    }
    limit = {"max_tokens": 1} if kind == "generate" else {}
    fingerprints = {}
    for name, worker in workers.items():
        stack.ready(worker)
        fingerprints[name] = getattr(client, kind)(*BODIES[kind], model=name, **limit).result(120).fingerprint
    assert fingerprints["today"] == fingerprints["released"]
