"""docker-compose.yml, as the real `docker-compose config` reads it."""

import re
from pathlib import Path

import pytest
import yaml

from busload.cli import _build
from busload.settings import DEFAULT_GRACE_PERIOD, WorkerSettings
from busload.store.connection.address import DEFAULT_PORT, Address
from tests.deploy.compose import compose, seconds, services
from tests.support.processes import ROOT

MONITORING = ("--profile", "monitoring")
GPU = ("-f", "deploy/docker-compose.gpu.yml")
VLLM = ("-f", "deploy/docker-compose.vllm.yml")
SENTINEL = ("-f", "deploy/docker-compose.sentinel.yml")
WORKERS = ("worker", "embed-worker", "generate-worker")
BASE = {"redis", "migrate", "gateway", "flower", *WORKERS}


@pytest.fixture(scope="module", params=[(), GPU, VLLM, SENTINEL], ids=["cpu", "gpu", "vllm", "sentinel"])
def everything(request):
    return services(*MONITORING, *request.param)


def test_the_monitoring_profile_adds_prometheus_and_grafana():
    assert set(services()) == set(services(*GPU)) == BASE
    assert set(services(*MONITORING)) == BASE | {"prometheus", "grafana"}


def test_ports_are_published_on_loopback_only(everything):
    assert {port["host_ip"] for service in everything.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    assert everything["redis"]["ports"][0]["published"] == str(DEFAULT_PORT)


def test_each_published_port_is_the_one_that_its_health_check_tries(everything):
    for service in everything.values():
        for port in service.get("ports", ()):
            assert str(port["target"]) in " ".join(service["healthcheck"]["test"])


def test_busload_starts_once_the_store_has_been_migrated(everything):
    assert everything["migrate"]["command"][0] == "migrate"
    for name in BASE - {"redis", "migrate"}:
        assert everything[name]["depends_on"]["migrate"]["condition"] == "service_completed_successfully"


def test_every_lasting_service_is_checked_and_restarted(everything):
    for service in map(everything.get, everything.keys() - {"migrate"}):
        assert service["healthcheck"]["test"]
        assert service["restart"] == "unless-stopped"


def test_workers_can_be_scaled_share_a_model_cache_and_get_time_to_drain(everything):
    for worker in map(everything.get, WORKERS):
        assert not {"container_name", "hostname", "ports"} & worker.keys()
        assert [volume["source"] for volume in worker["volumes"]] == ["models"]
        grace = float(worker["environment"].get("BUSLOAD_GRACE_PERIOD", DEFAULT_GRACE_PERIOD))
        assert seconds(worker["stop_grace_period"]) >= grace + 15


def test_what_is_mounted_from_the_repository_is_there_and_read_only(everything):
    binds = [v for service in everything.values() for v in service.get("volumes", ()) if v["type"] == "bind"]
    assert len(binds) >= 4
    assert all(Path(bind["source"]).exists() and bind["read_only"] for bind in binds)


def test_prometheus_looks_up_every_replica_where_it_serves_metrics(everything):
    jobs = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())["scrape_configs"]
    lookups = [lookup for job in jobs for lookup in job.get("dns_sd_configs", ())]
    ports = {name: lookup["port"] for lookup in lookups for name in lookup["names"]}
    assert ports["gateway"] == everything["gateway"]["ports"][0]["target"]
    for name in WORKERS:
        environment = everything[name]["environment"]
        assert environment["BUSLOAD_METRICS_HOST"] == "0.0.0.0"
        assert environment["BUSLOAD_METRICS_PORT"] == str(ports[name])


@pytest.mark.parametrize(("variable", "given"), [("BUSLOAD_API_KEY", False), ("PROMETHEUS_API_KEY", True)])
def test_prometheus_has_a_key_only_if_it_is_given_its_own(variable, given):
    prometheus = services(*MONITORING, dotenv=f"{variable}=open-sesame")["prometheus"]
    assert ("open-sesame" in str(prometheus)) == given


def test_the_gpu_file_gives_each_worker_every_gpu_and_cuda_torch():
    for worker in map(services(*GPU).get, WORKERS):
        (gpus,) = worker["deploy"]["resources"]["reservations"]["devices"]
        assert gpus == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
        assert worker["build"]["args"] == {"TORCH_INDEX": ""}
        assert worker["environment"]["BUSLOAD_DEVICE"] == "cuda"


@pytest.fixture
def settings_of(monkeypatch):
    """As a worker with this service's command and environment would read them."""

    def read(service):
        with monkeypatch.context() as patch:
            for name, value in service["environment"].items():
                patch.setenv(name, value)
            command = _build("worker").commands["worker"]
            flags = command.make_context("worker", service["command"][1:]).params
            return WorkerSettings.read(**{name: value for name, value in flags.items() if value})

    return read


@pytest.mark.parametrize(
    ("overlay", "expected"),
    [((), [["embed", "generate"]]), (GPU, [["embed", "generate"]]), (VLLM, [["generate"], ["embed"]])],
    ids=["cpu", "gpu", "vllm"],
)
def test_the_local_models_share_one_worker(settings_of, overlay, expected):
    running = [
        service for name, service in services(*overlay).items() if name in WORKERS and service["scale"]
    ]
    assert [[model.kind.name for model in settings_of(each).served()] for each in running] == expected


@pytest.mark.parametrize("overlay", [(), GPU], ids=["cpu", "gpu"])
def test_the_workers_for_one_model_serve_what_the_shared_one_does(settings_of, overlay):
    configured = services(*overlay, dotenv="GENERATE_ADAPTERS=a=org/lora")
    both, embedder, generator = (settings_of(configured[name]).served() for name in WORKERS)
    assert both == embedder + generator


def test_replicas_are_told_how_many_share_the_memory(settings_of):
    worker = services(*GPU, dotenv="WORKERS=3")["worker"]
    assert worker["scale"] == settings_of(worker).memory_shared_by == 3


@pytest.mark.parametrize(("dotenv", "gibibytes"), [("", 4), ("GPU_HEADROOM_BYTES=0", 0)])
def test_the_gpu_file_leaves_room_for_further_embedders(settings_of, dotenv, gibibytes):
    assert settings_of(services(*GPU, dotenv=dotenv)["worker"]).gpu_headroom_bytes == gibibytes * 2**30


@pytest.mark.parametrize(("dotenv", "parser"), [("", "hermes"), ("TOOL_CALL_PARSER=mistral", "mistral")])
def test_vllm_is_started_with_tools_on(dotenv, parser):
    command = services(*VLLM, dotenv=dotenv)["vllm"]["command"]
    assert {"--enable-auto-tool-choice", f"--tool-call-parser={parser}"} <= set(command)


@pytest.mark.parametrize(("dotenv", "gpus"), [("", 1), ("TENSOR_PARALLEL_SIZE=4\nGENERATE_MODEL=a/b", 4)])
def test_the_vllm_file_puts_a_worker_in_front_of_the_model_that_vllm_serves(dotenv, gpus):
    configured = services(*VLLM, dotenv=dotenv)
    vllm, worker = configured["vllm"], configured["generate-worker"]
    model, *flags = vllm["command"]
    flags = dict(flag.partition("=")[::2] for flag in flags)
    assert flags["--tensor-parallel-size"] == str(gpus)
    assert "ports" not in vllm

    given = _build("worker").commands["worker"].make_context("worker", worker["command"][1:]).params
    assert (*given["generate"], given["backend_url"]) == (model, f"http://vllm:{flags['--port']}")
    assert f":{flags['--port']}/health" in vllm["healthcheck"]["test"][-1]
    assert {name: need["condition"] for name, need in worker["depends_on"].items()} == {
        "migrate": "service_completed_successfully",
        "vllm": "service_healthy",
    }


def test_the_sentinel_file_points_every_service_at_three_sentinels_on_addresses_of_their_own():
    configured = services(*SENTINEL, dotenv="REDIS_PASSWORD=a/b\nREDIS_PASSWORD_IN_URL=a%2Fb")
    servers = {name: service for name, service in configured.items() if "build" not in service}
    addresses = {name: server["networks"]["default"]["ipv4_address"] for name, server in servers.items()}
    assert addresses == {name: server["environment"]["ADDRESS"] for name, server in servers.items()}
    assert len(set(addresses.values())) == 6
    for name in BASE - {"redis"}:
        address = Address.parse(configured[name]["environment"]["BUSLOAD_REDIS_URL"])
        assert [at.host for at in address.sentinels] == [addresses[f"sentinel-{n}"] for n in (1, 2, 3)]
        assert (address.min_replicas, address.password, address.sentinels[0].password) == (1, "a/b", "a/b")


def test_the_tenants_file_is_mounted_where_the_gateway_is_told_of_it():
    gateway = services("-f", "deploy/docker-compose.tenants.yml")["gateway"]
    (mount,) = gateway["configs"]
    variables = {flag.name: flag.envvar for flag in _build("gateway").commands["gateway"].params}
    assert gateway["environment"][variables["tenants_file"]] == mount["target"]


def test_the_example_env_shows_every_variable_and_works_as_written():
    example = re.sub(r"(?m)^#(?=[A-Z_]+=)", "", (ROOT / ".env.example").read_text())
    used = compose(*MONITORING, *GPU, *VLLM, *SENTINEL, "config", "--no-interpolate")
    assert set(re.findall(r"(?m)^([A-Z_]+)=", example)) == set(re.findall(r"\$\{([A-Z_]+)", used))

    configured = services(dotenv=example)
    address = Address.parse(configured["gateway"]["environment"]["BUSLOAD_REDIS_URL"])
    assert address.password == configured["redis"]["command"][-1] == "change/me"
    assert configured["embed-worker"]["cpus"] == 2
