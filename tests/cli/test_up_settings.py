"""`busload up` with its workers' settings, on a Redis where an earlier run served other weights."""

import pytest

import busload
from tests.support.processes import Stack
from tests.support.waiting import free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    from tests.support.encoders import save_tiny_embedder

    folder = tmp_path_factory.mktemp("up")
    model = save_tiny_embedder(folder)
    (models := folder / "models.toml").write_text(f'[models.listed]\nembed = "{model}"')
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
            models=models,
            model_memory="1GiB",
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


def test_one_worker_serves_the_flags_and_the_file(up):
    workers = up.stack.survey().workers
    assert len({worker.pid for worker in workers}) == 1
    assert {worker.queue.split(".", 2)[2] for worker in workers} == {up.model, "odd_jobs", "listed"}


def test_the_memory_limit_reaches_the_worker(up):
    assert {worker.model_memory for worker in up.stack.survey().workers} == {2**30}
