"""Both targets of the Dockerfile, built and run with buildah."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from busload import Client
from tests.deploy import images
from tests.deploy.compose import services
from tests.deploy.images import ImageCompose, buildah, entry_point, in_container, main_process, output_of
from tests.support.flower_api import Flower
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

USER = 10001
EMBED = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module", autouse=True)
def built():
    images.build()
    yield
    buildah("rm", "--all")


def test_the_services_run_from_the_images_as_their_own_user_and_stop_cleanly(tmp_path):
    ours = ("gateway", "flower", "worker")
    with ImageCompose(tmp_path) as up:
        up.up(dict.fromkeys(ours, 1))
        with httpx.Client(base_url=up["gateway"].url, timeout=120, trust_env=False) as gateway:
            reply = gateway.post("/v1/embeddings", json={"input": "a kettle"}).raise_for_status()
            assert len(reply.json()["data"][0]["embedding"]) == 384
            line = b'{"custom_id": "1", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a"}}'
            gateway.post("/v1/files", data={"purpose": "batch"}, files={"file": line}).raise_for_status()
        with Client(f"redis://127.0.0.1:{up['redis'].port}") as client:
            answer = client.generate("The capital of France is", max_tokens=3, temperature=0)
            assert "Paris" in answer.result(120).text
        wait_until(lambda: len(Flower(up["flower"].url).workers()) == 1)

        for name in ours:
            process = main_process(up[name])
            assert set(process.uids()) == {USER}
            # What it stores is where the compose file puts a volume.
            for volume in up.services[name].get("volumes", ()):
                stored = Path(f"/proc/{process.pid}/root{volume['target']}").iterdir()
                assert {path.stat().st_uid for path in stored} == {USER}
            process.terminate()
        for name in ours:
            assert up[name].wait() == 0, up[name].log


def test_a_worker_that_is_told_to_use_a_gpu_exits_if_it_finds_none(stack):
    worker = services("-f", "deploy/docker-compose.gpu.yml")["worker"]
    env = {"BUSLOAD_DEVICE": worker["environment"]["BUSLOAD_DEVICE"], "CUDA_VISIBLE_DEVICES": ""}
    command = entry_point("worker", "worker", "--embed", EMBED, "--metrics-port", "0", env=env | stack.env)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert "sees 0 CUDA devices; check the driver" in done.stderr


@pytest.mark.parametrize(("target", "has_torch"), [("gateway", False), ("worker", True)])
def test_an_images_packages_fit_together_and_only_the_workers_has_torch(target, has_torch):
    listing = output_of(*in_container(target, "sh", "-c", "pip check && pip list --format freeze"))
    assert ("\ntorch==" in listing) == has_torch


def test_torch_is_in_a_layer_below_any_that_an_edit_of_busload_changes():
    layers = [
        step["created_by"] for step in images.described("worker")["history"] if "empty_layer" not in step
    ]
    *_, torch, wheel, busload = layers
    assert torch.endswith(" torch")
    assert "COPY" in wheel
    assert "[worker," in busload


def test_torch_compiles_no_kernels_of_its_own_in_a_worker():
    check = "import busload.workers.engines, torch._native.common_utils as jit"
    check += "; print(jit.check_native_jit_disabled())"
    assert output_of(*in_container("worker", "python", "-c", check)) == "True"


def test_triton_links_to_a_driver_for_a_user_with_no_home_and_keeps_that_on_the_volume(tmp_path):
    """The driver's functions do nothing. Triton is this machine's, since a CPU build of torch brings none."""
    triton = Path(find_spec("triton").origin).parent
    called = set(re.findall(r"\b(cu[A-Z]\w+)\(", (triton / "backends/nvidia/driver.c").read_text()))
    stubs = [f"void {name}{version}() {{}}" for name in called for version in ("", "_v2")]
    driver, models = tmp_path / "driver", tmp_path / "models"
    for folder in (driver, models):
        folder.mkdir()
        folder.chmod(0o777)
    (driver / "stubs.c").write_text("\n".join(stubs))
    output_of("gcc", "-shared", "-fPIC", "-o", driver / "libcuda.so.1", driver / "stubs.c")

    volumes = [f"{triton}:/mnt/triton:ro", f"{driver}:/usr/local/nvidia/lib64:ro", f"{models}:/models"]
    flags = ["--user=12345", *(f"--volume={volume}" for volume in volumes)]
    env = {"PYTHONPATH": "/mnt", "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64", "HOME": "/"}
    link = "from triton.backends.nvidia.driver import CudaUtils; CudaUtils()"
    output_of(*in_container("worker", "python", "-c", link, env=env, flags=flags))
    assert list(models.rglob("cuda_utils*.so"))


def test_secrets_and_clutter_stay_out_of_the_build_context(tmp_path):
    wanted = {"deploy/probe.py", "src/busload/store/lua/shared/requests.lua"}
    for name in (*wanted, ".env", ".venv/bin/python", ".git/config", "src/__pycache__/a", "src/a.egg-info/b"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    shutil.copy(ROOT / ".dockerignore", tmp_path)
    container = buildah("from", "scratch")
    buildah("copy", "--contextdir", tmp_path, container, tmp_path, "/")
    root = Path(buildah("mount", container))
    assert {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()} == wanted
