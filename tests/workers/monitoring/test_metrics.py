"""What a worker's /metrics says of work whose every figure is known."""

from contextlib import suppress
from types import SimpleNamespace

import pynvml
import pytest

from busload import Client, RequestFailed, batched
from busload.errors import ItemError
from busload.wire.models import ModelInfo
from busload.workers.monitoring.gpu import GpuMetrics
from tests.support.scrapes import Scrape
from tests.support.waiting import wait_until

MODEL = ModelInfo(kind="embed", name="m", max_queued_items=1, max_queued_bytes=1, result_ttl=1)


@batched(name="coder")
def fail_with_own_codes(codes):
    return [ItemError("no", code=code) for code in codes]


@pytest.fixture(scope="module")
def client(shared_stack):
    with Client(shared_stack.url) as client:
        yield client


def after(worker, handles):
    """A caller has its result a moment before the worker has counted it."""
    for handle in handles:
        with suppress(RequestFailed):
            handle.result(60)
    wait_until(lambda: Scrape(worker.metrics_url)("request_seconds_count") == len(handles))
    return Scrape(worker.metrics_url)


def test_batches_and_requests_are_counted_and_timed_under_any_model_name(shared_stack, client):
    name = 'we"ird\\ {name="x"} é'
    worker = shared_stack.cheap(name=name, max_batch_size=4, max_batch_tokens=10, max_wait_ms=20)
    handles = []
    for texts, priority in ((["!sleep 0.3"], 9), (list("abcd"), 0), (["a " * 9 + "a", "b " * 9 + "b"], 0)):
        handles.append(client.embed(texts, model=name, priority=priority))
        handles[-1].result(60)

    scrape = after(worker, handles)

    assert scrape("items_total", kind="embed", model=name) == 7
    assert (scrape("batch_size_count"), scrape("batch_size_sum"), scrape("batch_tokens_sum")) == (4, 7, 26)
    assert [scrape("batch_size_bucket", le=le) for le in ("1.0", "2.0", "4.0", "+Inf")] == [3, 3, 4, 4]
    assert [scrape("windows_closed_total", reason=r) for r in ("size", "tokens", "time")] == [1, 2, 1]
    assert [scrape("request_seconds_count", lane=lane) for lane in "0369"] == [2, 0, 0, 1]
    assert scrape("request_seconds_bucket", lane="9", le="0.25") == 0
    timings = [handle.result().timing for handle in handles]
    queued, computed = sum(t.queue_ms for t in timings) / 1000, sum(t.compute_ms for t in timings) / 1000
    assert scrape("request_queue_seconds_sum") == pytest.approx(queued, abs=1e-4)
    assert scrape("request_compute_seconds_sum") == pytest.approx(computed, abs=1e-4)
    assert scrape("engine_busy_seconds_total") == pytest.approx(computed, abs=1e-4)


def test_errors_are_counted_by_cause_for_requests_items_and_batches(shared_stack, client):
    worker = shared_stack.cheap(name="faulty")
    handles = []
    for texts in (["!raise"], ["fine", "", "!nan"], ["!flaky 2"], ["!oom 1", "fine"]):
        handles.append(client.embed(texts, model="faulty"))
        with suppress(RequestFailed):
            handles[-1].result(60)

    scrape = after(worker, handles)

    def causes(name):
        return {sample.labels["cause"]: sample.value for sample in scrape.samples(name) if sample.value}

    assert causes("request_errors_total") == {"model_error": 1}
    assert causes("item_errors_total") == {"model_error": 1, "empty_input": 1, "not_finite": 1}
    assert causes("batch_errors_total") == {"model_error": 1, "transient": 2, "out_of_memory": 1}
    assert scrape("retries_total") == 2


def test_a_task_that_makes_up_error_codes_cannot_grow_the_labels(shared_stack, client):
    worker = shared_stack.worker(task=f"{__name__}:fail_with_own_codes")
    codes = ["My secret text", *("code_" + "x" * (n % 30) + "y" * (n // 30) for n in range(99))]

    scrape = after(worker, [client.submit("coder", code) for code in codes])

    assert scrape("request_errors_total") == 100
    assert len(scrape.samples("request_errors_total")) <= 33
    assert "secret" not in scrape.text


def test_generation_reports_first_tokens_drafts_and_a_kv_cache_that_empties(shared_stack, client):
    worker = shared_stack.cheap("generate")
    handle = client.generate("!gate metrics", max_tokens=5, n=2)
    wait_until(lambda: Scrape(worker.metrics_url)("kv_cache_usage_ratio") == 0.002)
    shared_stack.open_gate("metrics")

    scrape = after(worker, [handle])

    assert (scrape("generated_tokens_total"), scrape("first_token_seconds_count")) == (10, 1)
    assert (scrape("draft_tokens_total"), scrape("accepted_draft_tokens_total")) == (20, 10)
    assert 0 < scrape("first_token_seconds_sum") < scrape("request_seconds_sum")
    wait_until(lambda: Scrape(worker.metrics_url)("kv_cache_usage_ratio") == 0)


def readings(collector):
    return {sample.name: sample.value for family in collector.collect() for sample in family.samples}


def test_a_gpu_reports_whatever_its_driver_can_tell(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": {"GPU-1": "handle"}.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(used=3, total=8),
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=40),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    gpu, memory = (
        GpuMetrics(MODEL, "GPU-1"),
        {"busload_gpu_memory_used_bytes": 3, "busload_gpu_memory_limit_bytes": 8},
    )

    assert readings(gpu) == {**memory, "busload_gpu_usage_ratio": 0.4}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)
    assert readings(gpu) == memory
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    assert readings(gpu) == {}


@pytest.mark.gpu
def test_a_real_gpu_shows_the_memory_that_torch_holds():
    import torch

    held = torch.zeros(2**28, dtype=torch.uint8, device="cuda:0")
    seen = readings(GpuMetrics.of_device(MODEL, "cuda:0"))
    assert held.nbytes <= seen["busload_gpu_memory_used_bytes"] <= seen["busload_gpu_memory_limit_bytes"]
