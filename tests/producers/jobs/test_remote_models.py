"""Jobs on a remote model, whose fingerprint says nothing of its weights."""

from functools import partial
from itertools import count

import numpy as np
import pyarrow.parquet as pq
import pytest

from busload import JobError, embed_file, generate_file
from tests.producers.jobs.files import beside, json_lines, write_texts
from tests.support.fake_backend import FakeBackend, finish, status, stream, vector_of, word

TEXTS = [f"text {n}" for n in range(20)]


class Wobbling(FakeBackend):
    """No two of its vectors are quite the same. It refuses a text of over 100 words."""

    weights = ""
    upon_marker = None  # what it does when the text "marker" comes, in place of answering
    _calls = count()

    def usual(self, call):
        if "messages" in call.body:
            return self._answer(call, call.body["messages"][-1]["content"])
        texts = call.body["input"]
        if any(len(text.split()) > 100 for text in texts) and "truncate_prompt_tokens" not in call.body:
            return call.reply(400, {"error": "too long"})
        if "marker" in texts and self.upon_marker:
            return self.upon_marker(call)
        wobble = 1e-3 * vector_of(str(next(self._calls)))
        data = [{"embedding": (vector_of(self.weights + text) + wobble).tolist()} for text in texts]
        return call.reply(200, {"data": data})

    def _answer(self, call, text):
        if text == "marker" and self.upon_marker:
            return self.upon_marker(call)
        wobble = next(self._calls) if "soup" in text or self.weights == "random" else ""
        return stream(word(f"{self.weights}{text}{wobble}"), finish())(call)


@pytest.fixture(scope="module")
def served(shared_stack):
    with Wobbling() as backend:
        shared_stack.worker(embed="theirs", backend_url=backend.url)
        shared_stack.worker(generate="writer", backend_url=backend.url)
        yield backend


@pytest.fixture
def backend(served):
    served.weights, served.upon_marker = "", None
    return served


@pytest.fixture
def job(shared_stack, backend, tmp_path):
    def run(function, texts, output, **options):
        source = write_texts(tmp_path / "in.jsonl", texts)
        return function(source, tmp_path / output, max_in_flight=1, url=shared_stack.url, **options)

    return run


@pytest.fixture
def embed(job):
    return partial(job, embed_file)


@pytest.fixture
def generate(job):
    return partial(job, generate_file)


@pytest.mark.parametrize(("weights", "reused"), [("", len(TEXTS)), ("new", 0)])
def test_vectors_are_reused_only_from_the_same_weights(embed, backend, weights, reused):
    old = embed(TEXTS, "old.npy").output
    backend.weights = weights
    new = embed(TEXTS, "new.npy", reuse=old)
    assert new.reused == reused
    np.testing.assert_allclose(np.load(new.output), [vector_of(weights + text) for text in TEXTS], atol=0.01)


def test_a_job_resumes_only_on_the_same_weights(embed, backend):
    texts = [*TEXTS, "marker"]
    backend.upon_marker = lambda call: call.reply(401, {})
    with pytest.raises(JobError, match="server failed"):
        embed(texts, "out.npy")
    backend.weights, backend.upon_marker = "new", None
    with pytest.raises(JobError, match=r"has changed on its server since the first 20 rows.*--restart"):
        embed(texts, "out.npy")
    backend.weights = ""
    assert embed(texts, "out.npy").resumed == len(TEXTS)


@pytest.mark.parametrize(("weights", "reused"), [("", 2), ("new", 0)])
def test_answers_are_reused_only_from_the_same_weights(generate, backend, weights, reused):
    old = generate(["a", "b"], "old.jsonl").output
    backend.weights = weights
    new = generate(["a", "b"], "new.jsonl", reuse=old)
    assert new.reused == reused
    assert [row["text"] for row in json_lines(new.output)] == [f"{weights}a", f"{weights}b"]


def test_a_job_of_answers_resumes_only_on_the_same_weights(generate, backend):
    backend.upon_marker = status(401)
    with pytest.raises(JobError, match="server failed"):
        generate(["a", "marker"], "out.jsonl")
    backend.weights, backend.upon_marker = "new", None
    with pytest.raises(JobError, match=r"has changed on its server.*--restart"):
        generate(["a", "marker"], "out.jsonl")
    backend.weights = ""
    assert generate(["a", "marker"], "out.jsonl").resumed == 1


def test_a_model_whose_greedy_answers_vary_can_still_run_a_job(generate, backend):
    backend.weights = "random"
    assert generate(["a"], "out.jsonl").rows == 1


def test_nothing_is_kept_of_a_job_whose_weights_changed_under_it(embed, backend, tmp_path):
    def swap(call):
        backend.weights, backend.upon_marker = "new", None
        backend.usual(call)

    backend.upon_marker = swap
    with pytest.raises(JobError, match="while the job ran"):
        embed([*TEXTS, "marker"], "out.npy")
    assert not (tmp_path / "out.npy").exists() and not beside(tmp_path / "out.npy", "partial").exists()


def test_an_output_says_that_a_text_may_have_been_cut(embed):
    first = embed(["word " * 200], "out.parquet", truncate=True).output
    again = embed(["word " * 200], "out.jsonl", truncate=True, reuse=first)
    assert pq.read_table(first)["truncated"].to_pylist() == [None]
    assert (again.reused, json_lines(again.output)[0]["truncated"]) == (1, None)


def test_a_vector_that_may_have_been_cut_is_not_reused_by_default(embed):
    cut = embed(["word " * 200], "cut.npy", truncate=True).output
    (failed,) = json_lines(embed(["word " * 200], "whole.npy", reuse=cut).errors)
    assert failed["error"]["code"] == "input_too_long"


def test_vectors_are_reused_from_a_backend_that_refuses_no_text(stack, tmp_path):
    with FakeBackend() as backend:
        stack.worker(embed="theirs", backend_url=backend.url)
        embed = partial(embed_file, write_texts(tmp_path / "in.jsonl", TEXTS), url=stack.url)
        assert embed(tmp_path / "new.npy", reuse=embed(tmp_path / "old.npy").output).reused == len(TEXTS)
