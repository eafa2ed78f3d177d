import json
import logging
import re
from unittest.mock import Mock

import pytest
import torch
import typer
from transformers import AutoModelForSequenceClassification
from typer.testing import CliRunner

from busload.cli import doctor
from busload.errors import ConfigurationError
from busload.store import scripts
from busload.store.connection import fitness
from busload.workers.engines.encoder.paths import OurLayers, StockLayers
from busload.workers.engines.ops.cpu.backend import CpuOps
from tests.support.encoders import (
    OUR_LAYERS,
    OUR_LINEARS,
    PADDED,
    STOCK_LAYERS,
    UNPADDED,
    load,
    save_tiny_embedder,
    save_tiny_transformer,
)
from tests.support.generation import GROUPED, save_tiny_model
from tests.support.waiting import free_port

pytestmark = pytest.mark.slow

ON_A_CPU = ("--device", "cpu", "--dtype", "float32", "--threads", 1)


@pytest.fixture
def run(request):
    request.addfinalizer(lambda: logging.getLogger("busload.workers.engines").setLevel(logging.NOTSET))
    app = typer.Typer()
    app.command()(doctor.doctor)
    return lambda *flags: CliRunner().invoke(app, list(map(str, flags)), catch_exceptions=False)


@pytest.fixture
def diagnosed(run):
    def diagnose(*flags):
        done = run("--json", *flags)
        return done.exit_code, json.loads(done.stdout)

    return diagnose


def redis_outcomes(report):
    return {check["name"]: check["outcome"] for check in report["redis"]}


def test_a_healthy_machine_has_every_path_checked_and_timed_with_no_redis(diagnosed, tmp_path):
    status, report = diagnosed("--embed", save_tiny_embedder(tmp_path), *ON_A_CPU)
    assert (status, report["verdict"], report["problems"], report["redis"]) == (0, "healthy", [], None)
    assert {"python", "busload", "torch", "transformers"} <= report["machine"]["versions"].keys()
    assert report["machine"]["devices"][0].startswith("cpu")
    passed = [path for path in report["model"]["paths"] if path["outcome"] == "passed"]
    names = [OUR_LAYERS, STOCK_LAYERS, OUR_LINEARS, PADDED, UNPADDED]
    assert [path["name"] for path in passed] == [f"{name}, float32" for name in names]
    assert all(path["per_second"] > 0 and path["distance"] < 1e-3 for path in passed)


@pytest.mark.parametrize("flag", ["--rerank", "--classify"])
def test_a_cross_encoder_is_timed_on_every_path_too(diagnosed, tmp_path, flag):
    model = save_tiny_transformer(tmp_path, "bert", auto=AutoModelForSequenceClassification, num_labels=1)
    status, report = diagnosed(flag, model, *ON_A_CPU)
    assert (status, report["problems"]) == (0, [])
    assert sum(bool(path["per_second"]) for path in report["model"]["paths"]) == 5


def test_a_wrong_path_is_found_even_below_the_one_that_a_worker_takes(run, monkeypatch, tmp_path):
    monkeypatch.setattr(StockLayers, "__call__", lambda self, plan, wanted, ids, *_: torch.ones(len(ids), 32))
    done = run("--embed", save_tiny_embedder(tmp_path), *ON_A_CPU)
    assert done.exit_code == 3
    assert re.search(r"stock layers, float32 +wrong .* differ from the stock forward pass", done.stdout)
    assert f"as: {OUR_LAYERS}" in done.stdout
    assert "Verdict: degraded" in done.stdout


@pytest.mark.parametrize(
    ("layers", "error", "problems"),
    [
        (
            OurLayers,
            TypeError("no argument 'scale'"),
            [f"({OUR_LAYERS}, float32): TypeError: no argument 'scale'"],
        ),
        pytest.param(OurLayers, NotImplementedError("it is not a BERT"), [], marks=pytest.mark.slow),
        pytest.param(StockLayers, TypeError("a worker would never come to it"), [], marks=pytest.mark.slow),
    ],
)
def test_a_fault_that_keeps_a_worker_off_a_faster_path_is_a_problem(
    diagnosed, monkeypatch, tmp_path, layers, error, problems
):
    monkeypatch.setattr(layers, "__init__", Mock(side_effect=error))
    status, report = diagnosed("--embed", save_tiny_embedder(tmp_path), *ON_A_CPU)
    assert report["problems"] == [f"a faster path failed {problem}" for problem in problems]
    assert status == (3 if problems else 0)


def test_a_generator_is_timed_on_every_path_too(diagnosed, tmp_path):
    status, report = diagnosed("--generate", save_tiny_model(tmp_path, "llama", **GROUPED), *ON_A_CPU)
    assert (status, {bool(path["per_second"]) for path in report["model"]["paths"]}) == (0, {True})


def test_it_shows_the_form_of_the_kernels(run):
    assert re.search(f"CPU kernels +{CpuOps.name}", run("--embed", "./missing").stdout)


def test_a_model_that_cannot_load_still_gives_a_report(diagnosed, tmp_path):
    status, report = diagnosed("--rerank", tmp_path / "missing")
    assert (status, report["verdict"]) == (1, "broken")
    assert "no such folder" in report["problems"][0]


@pytest.mark.parametrize("flags", [(), ("--embed", "a", "--rerank", "b")])
def test_it_takes_one_model(run, flags):
    with pytest.raises(ConfigurationError, match="name one model"):
        run(*flags)


def test_a_redis_is_checked_without_a_write(diagnosed, stack):
    status, report = diagnosed("--redis-url", stack.url)
    names = ("version", "persistence", "eviction", "permissions")
    assert (status, redis_outcomes(report)) == (0, dict.fromkeys(names, "passed"))
    assert stack.redis.client.dbsize() == 0
    stack.redis.client.config_set("appendonly", "no", "maxmemory-policy", "allkeys-lru")
    status, report = diagnosed("--redis-url", stack.url)
    assert (status, len(report["problems"])) == (3, 2)
    assert redis_outcomes(report)["persistence"] == redis_outcomes(report)["eviction"] == "unsafe"


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ("~* &* +@all -@dangerous", None),
        ("~* &* +@all -xadd", "may not run XADD;"),
        ("~busload* &* +@all", "GET on celery-task-meta-*"),
        ("~* resetchannels +@all", "PUBLISH, SUBSCRIBE"),
        ("~* &* +@all -@scripting", "evalsha"),
    ],
)
def test_what_a_user_may_not_do_is_named_and_the_password_is_not(diagnosed, shared_stack, rules, complaint):
    shared_stack.redis.client.execute_command(
        "ACL", "SETUSER", "u", "reset", "on", ">hunter2", *rules.split()
    )
    status, report = diagnosed("--redis-url", shared_stack.url.replace("//", "//u:hunter2@"))
    assert "hunter2" not in json.dumps(report)
    if complaint:
        assert status == 1
        assert complaint in report["problems"][0]
    else:
        assert (status, redis_outcomes(report)["eviction"]) == (0, "unknown")


def test_a_redis_that_is_away_or_too_old_is_broken(diagnosed):
    status, report = diagnosed("--redis-url", f"redis://127.0.0.1:{free_port()}")
    assert (status, redis_outcomes(report)) == (1, {"connection": "failed"})
    assert fitness._version({"redis_version": "6.2.14"})[0] == "failed"


def test_the_permissions_that_are_checked_cover_every_command_in_the_scripts():
    sources = " ".join(each.source for each in vars(scripts).values() if isinstance(each, scripts.Script))
    checked = {*" ".join(fitness.KEYED_COMMANDS.values()).split(), *(c[0] for c in fitness._OTHER_COMMANDS)}
    assert set(re.findall(r"\bcall\('([A-Z]+)'", sources)) - checked == set()


def test_the_fingerprint_is_that_of_a_worker_with_the_same_prompts(diagnosed, tmp_path):
    folder = save_tiny_embedder(tmp_path)
    _, report = diagnosed("--embed", folder, "--prompt", "query=a ", *ON_A_CPU)
    assert report["model"]["fingerprint"] == load(folder, prompts={"query": "a "}).info.fingerprint
