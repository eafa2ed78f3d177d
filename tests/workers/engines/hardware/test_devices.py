import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest
import torch

from busload.errors import ConfigurationError
from busload.workers.engines.hardware import cgroup, cores, gpus
from busload.workers.engines.hardware.cores import CoreShare, usable_cores
from busload.workers.engines.hardware.devices import (
    free_beside_neighbours,
    free_memory,
    gpu_share,
    pick_device,
    pick_dtype,
)
from busload.workers.engines.hardware.gpus import GpuUse, least_used

CPU = torch.device("cpu")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Lays out a cgroup tree in place of the kernel's."""
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroup, "MOUNT", tmp_path)

    def lay_out(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return lay_out


@pytest.fixture
def five_cores(container, monkeypatch):
    monkeypatch.setattr(cores, "_TORCH_THREADS", 5)
    monkeypatch.setattr(cores, "_affinity", lambda: list(range(5)))
    monkeypatch.setattr(cores, "_others_seconds", lambda: 0.0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("requested", "cause"), [("gpu", "not a device"), ("cuda:99", "there is no cuda:99")]
)
def test_a_device_that_is_not_there_is_refused(requested, cause):
    with pytest.raises(ConfigurationError, match=cause):
        pick_device(requested)


def test_an_unknown_dtype_is_refused_with_the_known_ones():
    with pytest.raises(ConfigurationError, match="float32, bfloat16, float16"):
        pick_dtype("fp16", CPU)


@pytest.mark.parametrize(("feature", "dtype"), [("avx2", torch.float32), ("amx_bf16", torch.bfloat16)])
def test_a_cpu_defaults_to_bfloat16_only_if_it_is_fast_at_it(monkeypatch, feature, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert pick_dtype(None, CPU) == dtype
    assert pick_dtype("float16", CPU) == torch.float16


def test_replicas_that_start_together_spread_evenly_over_the_gpus(tmp_path, monkeypatch):
    processes = [0] * 4

    def occupy_slowly(index):
        time.sleep(0.01)
        processes[index] += 1

    monkeypatch.setattr(gpus, "common_folder", lambda: tmp_path)
    monkeypatch.setattr(gpus, "_survey", lambda count: [GpuUse(running, 0) for running in processes])
    monkeypatch.setattr(gpus, "_occupy", occupy_slowly)
    with ThreadPoolExecutor(8) as replicas:
        assert sorted(replicas.map(gpus.claim_gpu, [4] * 8)) == [0, 0, 1, 1, 2, 2, 3, 3]


def test_all_the_models_of_a_worker_take_one_gpu(tmp_path, monkeypatch, request):
    taken = []
    monkeypatch.setattr(gpus, "common_folder", lambda: tmp_path)
    monkeypatch.setattr(gpus, "_survey", lambda count: [GpuUse(taken.count(at), 0) for at in range(count)])
    monkeypatch.setattr(gpus, "_occupy", taken.append)
    request.addfinalizer(gpus._claim_once.cache_clear)
    with ThreadPoolExecutor(3) as models:
        assert len(set(models.map(gpus.own_gpu, [7] * 3))) == 1


def test_gpus_are_surveyed_by_uuid_since_nvml_numbers_them_differently(monkeypatch):
    used = {"GPU-b": 30 * 2**30, "GPU-a": 2**20}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="ba"[index]))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda gpu: [])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda gpu: SimpleNamespace(used=used[gpu]))
    assert least_used(gpus._survey(2)) == 1


def test_taking_a_gpu_turns_cudnn_attention_off(monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    request.addfinalizer(
        partial(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    )
    torch.backends.cuda.enable_cudnn_sdp(True)
    pick_device("cuda")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("total", "others", "headroom", "expected"),
    [
        pytest.param(24, 0, None, 16, id="alone"),
        pytest.param(24, 0, 4, 12, id="before its neighbours"),
        pytest.param(24, 3, 4, 12, id="after them"),
        pytest.param(24, 6, 4, 10, id="after larger ones"),
        pytest.param(12, 0, 4, 2, id="on a small GPU"),
    ],
)
def test_a_cache_leaves_its_headroom_whoever_starts_first(monkeypatch, total, others, headroom, expected):
    ours = 8
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (total - ours - others, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: ours)
    assert free_beside_neighbours(torch.device("cuda", 0), headroom) == expected


@pytest.mark.parametrize(
    ("requested", "gpus", "workers", "expected"),
    [(None, 1, 1, 24), (None, 1, 3, 8), ("cuda", 4, 4, 24), ("cuda", 2, 3, 12), ("cuda:1", 4, 4, 6)],
)
def test_workers_divide_only_a_gpu_that_they_share(monkeypatch, requested, gpus, workers, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (23, 24))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert gpu_share(torch.device("cuda", 0), requested, workers) == expected


@pytest.mark.gpu
def test_the_default_device_is_a_gpu_with_memory_to_spare():
    device = pick_device(None)
    assert (device.type, device.index) == ("cuda", torch.cuda.current_device())
    assert free_memory(device) > 0


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 5),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/worker", {"pod/cpu.max": "250000 100000", "pod/worker/cpu.max": "max 100000"}, 2),
        ("3:cpu:/docker/1", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 5),
    ],
)
def test_a_containers_cpu_quota_caps_the_cores(five_cores, container, membership, files, expected):
    container(membership, files)
    assert usable_cores() == expected


def test_free_memory_is_within_the_containers_limit_and_counts_its_page_cache(container):
    assert cgroup.memory_left() == math.inf
    cached = "inactive_file 20\nactive_file 30"
    container("0::/", {"memory.max": "1000", "memory.current": "700", "memory.stat": cached})
    assert free_memory(CPU) == 350


def test_busy_workers_split_the_cores_and_an_idle_one_gives_its_share_back(five_cores, tmp_path):
    now = 1000.0
    first, second = (
        CoreShare(None, worker=name, folder=tmp_path / "marks", clock=lambda: now) for name in "ab"
    )
    assert first.claim() == 5
    second.claim()
    now += 1
    assert sorted([first.claim(), second.claim()]) == [2, 3]
    first.adjust()
    assert torch.get_num_threads() == first.threads < 5
    now += 10
    first.adjust()
    assert torch.get_num_threads() == 5


@pytest.mark.parametrize(("containers", "shares"), [("ab", [2, 2]), ("aa", [1, 1]), ("abc", [1, 2, 2])])
def test_a_quota_is_split_within_a_container_and_the_hosts_cores_across_them(
    five_cores, container, tmp_path, monkeypatch, containers, shares
):
    container("0::/", {"cpu.max": "200000 100000"})
    now, workers = 1000.0, []
    for name in containers:
        monkeypatch.setattr(socket, "gethostname", name.__str__)
        workers.append(
            CoreShare(None, worker=str(len(workers)), folder=tmp_path / "marks", clock=lambda: now)
        )
        workers[-1].claim()
    now += 1
    assert sorted(worker.claim() for worker in workers) == shares


@pytest.mark.parametrize(
    ("threads", "taken", "expected"), [(None, 0.2, 5), (None, 1.9, 3), (None, 5, 1), (4, 5, 4)]
)
def test_torch_keeps_off_the_cores_that_other_programs_use(
    five_cores, tmp_path, monkeypatch, threads, taken, expected
):
    now = 1000.0
    monkeypatch.setattr(cores, "_others_seconds", lambda: now * taken)
    share = CoreShare(threads, folder=tmp_path / "marks", clock=lambda: now)
    share.adjust()
    now += 1
    share.adjust()
    assert torch.get_num_threads() == expected


def test_explicit_threads_win_and_still_count_for_the_neighbours(five_cores, tmp_path):
    neighbour, fixed, other = (
        CoreShare(threads, worker=name, folder=tmp_path / "marks")
        for name, threads in {"a": None, "b": 4, "c": None}.items()
    )
    neighbour.claim()
    assert fixed.claim() == 4
    assert other.claim() <= 2


def test_the_models_of_one_worker_each_take_its_whole_share(five_cores, tmp_path):
    models = [CoreShare(None, folder=tmp_path / "marks") for _ in range(3)]
    assert [model.claim() for model in models] == [5, 5, 5]


def test_a_worker_that_cannot_leave_its_mark_takes_every_core(five_cores, tmp_path):
    assert CoreShare(None, folder=tmp_path / "no" / "such").claim() == 5
