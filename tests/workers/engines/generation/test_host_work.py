"""What a decode step asks of the host: few operators, one read-back, and text made while the GPU works."""

import pytest
import torch

from busload.batching.scheduler.drafter import Drafter
from busload.kinds.generate import GenerateBody
from busload.workers.engines.generation import sampling
from busload.workers.engines.generation.answer import Answer
from busload.workers.engines.generation.checkpoint import ModelCheckpoint, open_checkpoint
from busload.workers.engines.generation.grammar.compiler import GrammarCompiler
from busload.workers.engines.generation.paged import engine, runner
from busload.workers.engines.generation.penalties import Penalties
from busload.workers.engines.generation.prompts import Prompt
from busload.workers.engines.protocol import EngineOptions, SavedProgress
from tests.support.free_kernels import FreeEngine, FreeKernels
from tests.support.generation import GROUPED, PROMPTS, Driver, save_tiny_model

SEEDED = {"temperature": 1.2, "seed": 7, "ignore_eos": True, "max_tokens": 30}
EVERYTHING = {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 1, "logprobs": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **GROUPED)


@pytest.fixture(scope="module")
def plain(model):
    return Driver(model)


@pytest.fixture(scope="module")
def free(model):
    return FreeEngine(open_checkpoint(EngineOptions(model, device="cpu"))[0])


@pytest.fixture
def overlapping(model, plain, monkeypatch):
    monkeypatch.setattr(engine, "_runs_beside_the_host", lambda device: True)
    return Driver(model, kv_cache_bytes=7 * 4096)  # so small that sequences are preempted


def joined(stream):
    logprobs = [entry["token"] for delta in stream.deltas for entry in delta.logprobs or ()]
    return stream.text, stream.tokens, logprobs, stream.last.finish_reason, stream.last.completion_tokens


def test_an_eager_step_of_36_layers_has_at_most_700_operators_and_one_read_back(free):
    free.begin(3, 20, top_k=50_000, **EVERYTHING | {"logprobs": None})
    assert 36 * 10 < free.kernels.counts["operators"] <= 700
    assert free.kernels.counts["reads"] == 1
    free.begin(3, 20, **EVERYTHING)
    assert free.kernels.counts["operators"] <= 700
    assert free.kernels.counts["reads"] == 1


def test_a_step_with_drafts_still_has_one_read_back(free, monkeypatch):
    free.begin(3, 20, logit_bias={1: 1}, **EVERYTHING)
    plain = free.kernels.counts["operators"]
    monkeypatch.setattr(Drafter, "guesses", lambda drafter: iter([(1, 0.9), (2, 0.8), (1, 0.7)]))
    assert free.step().drafted == 9
    assert free.kernels.counts["operators"] <= plain + 4
    assert free.kernels.counts["reads"] == 1


def test_a_constrained_step_adds_a_few_operators_and_no_read_back(model):
    checkpoint = open_checkpoint(EngineOptions(model, device="cpu"))[0]
    logits, kernels = torch.empty(2, checkpoint.vocabulary, device="meta"), FreeKernels(checkpoint.vocabulary)
    compiled = GrammarCompiler(checkpoint).compile("start: /[a-z]+/", begins_text=True, param="tools")

    def counts(compiled=None, **fields):
        prompt = Prompt([0], GenerateBody(prompt=["."], **fields), 9, 0, compiled=compiled)
        answers = [Answer(number, prompt, checkpoint, SavedProgress()) for number in range(2)]
        kernels.counts.clear()
        with kernels, torch.inference_mode():
            sampling.sample(logits, answers, Penalties())
        return kernels.counts["operators"], kernels.counts["reads"]

    free, _ = counts()
    constrained, reads = counts(compiled, min_p=0.1, logit_bias={1: 1})
    assert (free < constrained <= free + 16, reads) == (True, 0)


def test_a_token_becomes_text_between_the_next_launch_and_its_read_back(overlapping, monkeypatch):
    events = []
    for owner, name in [(runner.ModelRunner, "run"), (ModelCheckpoint, "decode"), (sampling.Samples, "read")]:

        def noted(*arguments, name=name, method=getattr(owner, name)):  # noqa: B008
            events.extend([name] if events[-1:] != [name] else [])
            return method(*arguments)

        monkeypatch.setattr(owner, name, noted)
    stream = overlapping.add("Z", **SEEDED)
    overlapping.step()
    assert len(stream.tokens) == 1
    overlapping.step()
    events.clear()
    overlapping.step()
    assert events == ["run", "decode", "read"]
    overlapping.finish()
    assert len(overlapping.steps) == 30


def test_overlapping_changes_no_answer_and_sends_no_token_past_a_stop_string(plain, overlapping):
    body = SEEDED | EVERYTHING | {"max_tokens": 45}
    texts = [stream.text for stream in plain.staggered(PROMPTS, **body)]
    body["stop"] = [texts[0][28:33], texts[1][-6:-1], texts[2][1:5]]
    expected, found = (driver.staggered(PROMPTS, **body) for driver in (plain, overlapping))
    assert list(map(joined, found)) == list(map(joined, expected))
    assert {stream.last.finish_reason for stream in found} == {"stop", "length"}
    assert sum(step.preemptions for step in overlapping.steps) > 0
    assert overlapping.engine.kv_usage() == 0


def test_an_abort_or_a_failure_loses_no_token_that_awaits_its_text(plain, overlapping, monkeypatch):
    kept, aborted, failing = overlapping.add_all(["A bus", "Z", "Now"], **SEEDED)
    for _ in range(4):
        overlapping.step()
    overlapping.abort(aborted)
    expected = joined(plain.answer("A bus", **SEEDED))
    run = runner.ModelRunner.run

    def sabotaged(self, cache, chunks):
        if any(chunk.sequence.number == failing.number for chunk in chunks):
            raise ValueError
        return run(self, cache, chunks)

    monkeypatch.setattr(runner.ModelRunner, "run", sabotaged)
    overlapping.finish()
    assert joined(kept) == expected
    assert (len(failing.tokens), failing.last.error.code) == (4, "model_error")


@pytest.mark.gpu
@pytest.mark.parametrize("eager", [True, False])
def test_a_step_waits_for_the_gpu_only_to_read_its_tokens(model, monkeypatch, eager):
    driver = Driver(model, device="cuda", dtype="float16", no_cuda_graphs=eager)
    read = sampling.Samples.read

    def allowed(samples):
        torch.cuda.set_sync_debug_mode("default")
        choices = read(samples)
        torch.cuda.set_sync_debug_mode("error")
        return choices

    monkeypatch.setattr(sampling.Samples, "read", allowed)
    streams = [driver.add("A bus"), driver.add("Z", **SEEDED, **EVERYTHING)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        driver.finish()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [stream.last.error for stream in streams] == [None, None]
