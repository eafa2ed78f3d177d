"""Jobs on a real embedding model."""

import numpy as np
import pytest

from busload import Client, JobError, embed_file
from tests.producers.jobs.files import chunks_in, prose, records_in, vectors_in, write_texts, write_tree

pytestmark = pytest.mark.slow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def stack(shared_stack):
    """Its model is still loading, so the first job must wait for it."""
    worker = shared_stack.worker(embed=MODEL, dtype="float32", wait=False)
    worker.wait_for(lambda: f"busload.embed.{MODEL}" in shared_stack.survey().queues)
    return shared_stack


def test_a_jobs_vectors_are_those_that_a_client_gets(stack, tmp_path):
    texts = ["A kettle", "half \ud83d", "word " * 3000, "Un café crème"]
    source, output = write_texts(tmp_path / "in.jsonl", texts), tmp_path / "out.jsonl"
    assert embed_file(source, output, model=MODEL, truncate=True, url=stack.url).truncated == 1
    with Client(stack.url) as client:
        expected = client.embed(texts, truncate=True).result().vectors
    np.testing.assert_allclose([vector for _, vector in vectors_in(output)], expected, atol=1e-5)
    assert embed_file(source, tmp_path / "out.npy", reuse=output, truncate=True, url=stack.url).reused == 4
    with pytest.raises(JobError, match="prompt_name"):
        embed_file(source, tmp_path / "bad.npy", prompt_name="nope", url=stack.url)


def test_the_model_reads_each_chunk_whole_and_the_job_imports_no_torch(stack, tmp_path):
    documents = {
        "english.md": prose("night", 120),
        "japanese.txt": "夜行バスは金曜日に走ります。犬は無料です。" * 40,
        "unbroken.txt": "unbelievably,[SEP]🚌e\u0301" * 100 + "x" * 500,
    }
    corpus, output = write_tree(tmp_path / "corpus", documents), tmp_path / "out.parquet"
    size = "--chunk-tokens", 256, "--chunk-overlap", 20
    done = stack.run("embed", corpus, "-o", output, *size, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and " tokenizers\n" in done.stderr and " torch\n" not in done.stderr
    with Client(stack.url) as client:
        result = client.embed(chunks_in(output, documents), truncate=False).result(60)
    assert 240 < max(item.tokens for item in result.items) <= 256
    np.testing.assert_allclose([row["embedding"] for row in records_in(output)], result.vectors, atol=1e-4)
