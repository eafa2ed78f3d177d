"""A sample of `make sweep`, with a model for each path and for each way of being unusual."""

import pytest

from tests.sweep import cases

pytestmark = pytest.mark.slow

SERVED = {
    "generate": "llama gemma3 qwen3_moe qwen3_5 deepseek_v3 gpt_oss jamba mamba2 rwkv t5 bart",
    "embed": "bert xlm-roberta modernbert mpnet convbert fnet qwen3 t5",
    "classify": "distilbert deberta-v2 gpt2 bart xlnet",
    "rerank": "electra modernbert qwen3",
}


@pytest.mark.parametrize(("kind", "model_type"), [(k, name) for k in SERVED for name in SERVED[k].split()])
def test_a_tiny_checkpoint_gives_the_stock_answers(tmp_path, kind, model_type):
    verdict = cases.judge(kind, model_type, tmp_path)
    assert verdict.outcome == "equal", verdict.detail


@pytest.mark.parametrize("model_type", ["marian", "pegasus"])
def test_a_checkpoint_that_the_stock_library_fills_with_random_weights_is_refused(tmp_path, model_type):
    verdict = cases.judge("embed", model_type, tmp_path)
    assert verdict.outcome == "refused"
    assert "random weights" in verdict.detail


def test_the_sweep_finds_an_answer_that_is_slightly_off(tmp_path, monkeypatch):
    sweep = cases.SWEEPS["embed"]
    monkeypatch.setitem(
        cases.SWEEPS, "embed", sweep._replace(stock=lambda folder: sweep.stock(folder) * 1.01)
    )
    assert cases.judge("embed", "bert", tmp_path).outcome == "wrong"
