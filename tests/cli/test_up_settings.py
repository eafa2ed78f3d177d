"""`busload up` with its workers' settings, on a Redis where an earlier run served other weights."""

import pytest

import busload
from busload.cli.up import _gpu_headroom
from busload.settings import WorkerSettings
from busload.workers.runtime.lifecycle.engine_loader import engine_options
from tests.support.processes import Stack
from tests.support.waiting import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    from tests.support.encoders import save_tiny_embedder

    folder = tmp_path_factory.mktemp("up")
    model = save_tiny_embedder(folder)
    with Stack(folder, "--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru") as stack:
        for name in ("earlier", model):
            stack.cheap(name=name, allow_eviction=True).stop()
        up = stack.start(
            *("up", "--embed", model, "--task", "tests.support.service:odd_jobs"),
            env={
                "BUSLOAD_PROMPT": "query=a b ,doc=c ",
                "BUSLOAD_TRUNCATE": "1",
                "BUSLOAD_ALLOW_EVICTION": "1",
            },
            dtype="float16",
            port=free_port(),
            flower_port=free_port(),
            data_dir=folder / "data",
        )
        up.wait_for(lambda: "busload is ready" in up.log)
        up.stack, up.model = stack, str(model)
        yield up
        up.stop()


@pytest.fixture(scope="module")
def embed(up):
    """After the command that `up` printed."""
    (note,) = (
        line for line in up.log.splitlines() if line.startswith(f"busload: requests for {up.model!r} wait")
    )
    up.stack.run(*note.split("`")[1].split()[1:], check=True)
    with busload.Client(up.stack.url) as client:
        yield lambda text, **options: client.embed(text, model=up.model, **options).result(60)


def test_up_leaves_the_default_alone_and_says_that_it_has_no_worker(up):
    assert "the default, 'earlier', has no worker" in up.log
    assert up.stack.survey().queues["busload.embed.earlier"].default


@pytest.mark.parametrize(("name", "whole"), [("query", "a b d"), ("doc", "c d")])
def test_prompts_reach_the_embedding_worker_whole(embed, name, whole):
    assert embed("d", prompt_name=name).vectors == pytest.approx(embed(whole).vectors, abs=1e-5)


def test_truncate_reaches_it_too(embed):
    assert embed("a " * 100).items[0].truncated


def test_dtype_reaches_the_worker(up):
    assert any(", float16, " in worker.engine for worker in up.stack.survey().workers)


@pytest.mark.parametrize(
    ("kinds", "workers", "gibibytes"),
    [(["generate", "task"], 1, 0), (["embed", "generate", "rerank"], 1, 4), (["embed", "generate"], 2, 6)],
)
def test_a_kv_cache_leaves_room_for_each_other_models_worker(monkeypatch, kinds, workers, gibibytes):
    for name, value in _gpu_headroom([(kind, "a/b") for kind in kinds], workers).items():
        monkeypatch.setenv(name, value)
    assert (engine_options(WorkerSettings(generate="a/b")).gpu_headroom_bytes or 0) == gibibytes * 2**30
