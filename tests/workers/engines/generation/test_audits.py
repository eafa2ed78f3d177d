"""Generation's checks and audits, against faulty kernels."""

import logging
import math
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from busload.batching import audits
from busload.workers.engines.generation import checkpoint, prompts
from busload.workers.engines.generation.paged.runner import LlamaRunner, ModelRunner
from busload.workers.engines.ladder import NoSafePath
from busload.workers.engines.ops.interface import Segment
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.snapshot import weights_revision
from tests.support.faulty import audit_every_batch, break_every_model
from tests.support.generation import GROUPED, PROMPTS, Driver, running_ahead, save_tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDED = {"temperature": 1.2, "seed": 7, "ignore_eos": True, "frequency_penalty": 1}


@pytest.fixture(autouse=True)
def audited(monkeypatch):
    audit_every_batch(monkeypatch.setattr)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = GROUPED | {"max_position_embeddings": 400}
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", **config)


@pytest.fixture(params=[False, True], ids=["as on a CPU", "running ahead"])
def fault(request, monkeypatch):
    """The first rung's attention, which goes wrong on long contexts once it is told to."""
    fault, plan = SimpleNamespace(past=math.inf), ModelRunner._plan
    if request.param:
        running_ahead(monkeypatch)

    def faulty_plan(runner, cache, chunks):
        if type(runner) is not LlamaRunner or max(chunk.end for chunk in chunks) <= fault.past:
            return plan(runner, cache, chunks)
        blind = [Segment(range(c.start, c.end), range(c.start, c.end), c.sequence.blocks) for c in chunks]
        return runner.ops.plan(blind, cache)

    monkeypatch.setattr(ModelRunner, "_plan", faulty_plan)
    return fault


def outcomes(driver):
    return [finding.outcome for finding in driver.engine.info.ladder.findings]


def test_after_a_failed_audit_answers_go_on_as_if_nothing_had_happened(model, fault, caplog):
    driver = Driver(model, max_batch_size=4)
    expected = driver.staggered(PROMPTS[:3], **SEEDED)
    streams = driver.add_all(PROMPTS[:3], **SEEDED)
    for _ in range(4):
        driver.step()
    fault.past = 128  # no live context is that long, but the probe's is
    with caplog.at_level(logging.INFO, "busload"):
        caplog.clear()
        assert driver.step().deltas == []
        driver.finish()
    assert [(s.tokens, s.text, s.last.prompt_tokens, s.last.completion_tokens) for s in streams] == [
        (s.tokens, s.text, len(s.prompt_tokens), 12) for s in expected
    ]
    assert "stock layers" in driver.engine.info.current_description()
    assert driver.engine.info.ladder.audits["failed"] == 1
    assert sum("failed an audit" in line for line in caplog.messages) == 1


def test_a_constraint_holds_through_a_failed_audit(model, fault):
    driver = Driver(model, max_batch_size=4)
    body = SEEDED | {"structured_outputs": {"regex": "(stop [a-z]{2}, ){4}end"}, "max_tokens": 50}
    expected = driver.answer("Z", **body)
    streams = [driver.add("Z", **body) for _ in range(2)]
    for _ in range(3):
        driver.step()
    fault.past = 128
    driver.finish()
    assert driver.engine.info.ladder.audits["failed"] == 1
    assert [(s.text, s.last.finish_reason) for s in streams] == [(expected.text, "stop")] * 2


def test_audits_fit_in_a_full_batch_and_show_in_no_count(model):
    driver = Driver(model, max_batch_size=2)
    streams = driver.add_all(["A bus", "Z"], ignore_eos=True)
    driver.finish()
    assert driver.engine.info.ladder.audits == {"passed": len(driver.steps) - 1, "failed": 0}
    assert {len(step.sequences) for step in driver.steps[1:]} == {1}
    useful = sum(step.tokens - step.drafted + step.accepted for step in driver.steps)
    assert useful == sum(len(s.prompt_tokens) + 11 for s in streams)
    assert driver.engine.kv_usage() == 0


def test_audits_take_at_most_a_hundredth_of_the_work_and_an_idle_engine_does_none(model, monkeypatch):
    monkeypatch.setattr(audits, "SHARE_OF_WORK", 0.01)
    driver = Driver(model)
    for _ in range(500):
        driver.step()
    assert driver.engine.info.ladder.audits.total() == 0
    driver.add_all(PROMPTS * 2, max_tokens=80, ignore_eos=True)
    driver.finish()
    assert 0 < driver.engine.info.ladder.audits["passed"] * 4 <= sum(s.tokens for s in driver.steps) / 100


@pytest.mark.parametrize("model_type", ["llama", "bloom"], ids=["paged", "windowed"])
def test_with_no_safe_path_left_no_token_is_given(tmp_path, monkeypatch, model_type):
    driver = Driver(save_tiny_model(tmp_path, model_type, **(GROUPED if model_type == "llama" else {})))
    driver.answer("Z")
    stream = driver.add("A bus")
    run = ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda *call: run(*call).flip(-1))
    with break_every_model(lambda: True), pytest.raises(NoSafePath, match="failed an audit"):
        driver.step()
    assert stream.deltas == []


def test_an_answer_is_cut_or_refused_if_the_safer_paths_cache_is_smaller(model):
    driver = Driver(model)
    (item,) = driver.prepare(prompt="x" * 30, max_tokens=50)
    checkpoint = driver.engine._checkpoint
    assert prompts.fit(item, checkpoint, 80) is item
    assert prompts.fit(item, checkpoint, 48).payload.max_tokens == 18
    assert prompts.fit(item, checkpoint, 16).code == "prompt_too_long"


def test_a_safer_path_loads_the_commit_that_the_first_did(monkeypatch):
    monkeypatch.setattr(checkpoint, "_load_model", load := MagicMock())
    load.return_value.generation_config.eos_token_id = 0
    opened, _ = checkpoint.open_checkpoint(EngineOptions(SMOL, device="cpu"))
    opened.load_model()
    first, again = (call.args[0].options.revision for call in load.call_args_list)
    assert first == again == weights_revision(EngineOptions(SMOL))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_raises_no_false_alarm(monkeypatch, dtype):
    driver = Driver(SMOL, dtype=dtype)
    ladder, distances = driver.engine.info.ladder, []
    judge = ladder.passes_audit
    monkeypatch.setattr(ladder, "passes_audit", lambda found: distances.append(found) or judge(found))
    driver.staggered(PROMPTS, max_tokens=17, ignore_eos=True)
    print(f"{ladder.description}: {ladder.findings[-1].distance:.2%} at load, {max(distances):.2%} in audits")
    assert outcomes(driver) == ["passed"]
    assert ladder.audits == {"passed": 20, "failed": 0}
