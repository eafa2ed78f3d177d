"""A model keeps its fingerprint from one version to the next, or no job could resume across them."""

import json

import pytest

from tests.compatibility.releases import latest_release_only

pytestmark = pytest.mark.slow

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
BODIES = {"embed": ["a bus"], "generate": ["The bus"], "rerank": ["bus", ["a bus"]]}


@latest_release_only
@pytest.mark.parametrize("kind", MODELS)
def test_a_real_model_has_the_fingerprint_that_the_release_gave_it(stack, old, client, kind):
    options = {kind: MODELS[kind], "dtype": "float32", "device": "cpu", "threads": 1}
    worker = old.worker(name="released", **options)
    [released] = json.loads(old.run("models", "list", "--json").stdout)
    worker.stop()
    assert stack.run("migrate").returncode == 0
    stack.worker(name="today", **options)
    limit = {"max_tokens": 1} if kind == "generate" else {}
    result = getattr(client, kind)(*BODIES[kind], model="today", **limit).result(120)
    assert result.fingerprint == released["fingerprint"]


def test_an_int8_model_has_the_fingerprint_that_the_release_gave_it(stack, client):
    """The release needs ONNX Runtime for int8, so this is what it gave for one commit of the model."""
    stack.worker(
        embed=MODELS["embed"], revision="1110a243fdf4706b3f48f1d95db1a4f5529b4d41", dtype="int8", threads=1
    )
    assert client.embed(*BODIES["embed"]).result(120).fingerprint == "81fe4ebe495d9f2a"
