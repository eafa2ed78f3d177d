"""The manifests, against Kubernetes' strict schemas and against models generated from KEDA's CRDs."""

import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObject

from busload.cli import _build
from busload.settings import DEFAULT_GRACE_PERIOD
from tests.support.processes import ROOT

DEPLOY = ROOT / "deploy"
KUSTOMIZATION = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())
MANIFESTS = {
    (manifest["kind"], manifest["metadata"]["name"]): manifest
    for path in KUSTOMIZATION["resources"]
    for manifest in yaml.safe_load_all((DEPLOY / path).read_text())
}
PODS = {name: m["spec"]["template"] for (_, name), m in MANIFESTS.items() if "template" in m["spec"]}
KINDS = ("embed", "generate")


def container(name):
    (only,) = PODS[name]["spec"]["containers"]
    return only


def kustomized(folder):
    assert shutil.which("kustomize"), "kustomize is not installed; `make test` installs it"
    text = subprocess.check_output(["kustomize", "build", folder])
    return {(m["kind"], m["metadata"]["name"]): m for m in yaml.safe_load_all(text)}


def test_the_kustomization_takes_in_every_manifest_and_all_that_they_refer_to():
    assert set(KUSTOMIZATION["resources"]) == {
        f"kubernetes/{p.name}" for p in DEPLOY.glob("kubernetes/*.yaml")
    }
    generated = {config["name"]: config["files"] for config in KUSTOMIZATION["configMapGenerator"]}
    assert generated["redis"] == ["redis.conf"]
    assert set(generated["prometheus"]) == {f"prometheus/{p.name}" for p in DEPLOY.glob("prometheus/*")}
    volumes = [volume for pod in PODS.values() for volume in pod["spec"].get("volumes", ())]
    assert {volume["configMap"]["name"] for volume in volumes if "configMap" in volume} == set(generated)


@pytest.mark.parametrize("version", ["1.30", "1.35"])
def test_the_manifests_meet_kubernetes_schemas(version):
    for (kind, _), manifest in MANIFESTS.items():
        if kind != "ScaledObject":
            assert kubernetes_validate.validate(manifest, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            MANIFESTS["Service", "api"] | {"spec": {"prots": []}}, version, strict=True
        )


@pytest.mark.parametrize("kind", KINDS)
def test_an_autoscaler_meets_kedas_schema_and_goes_down_to_zero(kind):
    manifest = MANIFESTS["ScaledObject", f"{kind}-worker"]
    parsed = ScaledObject.model_validate(manifest)
    # The model drops fields that it does not know, so a misspelt one shows here.
    assert parsed.model_dump(by_alias=True, exclude_unset=True, mode="json") == manifest
    assert parsed.spec.min_replica_count == 0
    assert parsed.spec.scale_target_ref.name == f"{kind}-worker"
    assert "replicas" not in MANIFESTS["Deployment", f"{kind}-worker"]["spec"], "each apply would reset it"


@pytest.mark.parametrize("kind", KINDS)
def test_an_autoscaler_asks_for_what_the_gateways_want_or_one_worker_to_begin_with(kind, tmp_path):
    (trigger,) = MANIFESTS["ScaledObject", f"{kind}-worker"]["spec"]["triggers"]
    assert (trigger["metricType"], trigger["metadata"]["threshold"]) == ("AverageValue", "1")
    _, flag, model = container(f"{kind}-worker")["args"]
    assert flag == f"--{kind}"

    def case(wanted_by_gateway, replicas):
        wanted = {(model, gateway): value for gateway, value in enumerate(wanted_by_gateway)}
        series = [
            {
                "series": f'busload_workers_wanted{{kind="{kind}",model="{name}",instance="{n}"}}',
                "values": value,
            }
            for (name, n), value in {**wanted, ("another", 0): "9"}.items()
        ]
        check = {"expr": trigger["metadata"]["query"], "exp_samples": [{"labels": "{}", "value": replicas}]}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}

    cases = [case(["3", "3"], 3), case(["0", "0"], 0), case([], 1)]
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"tests": cases}))
    assert shutil.which("promtool"), "promtool is not installed; `make test` installs it"
    done = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "cases.yml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", PODS)
def test_a_pod_is_probed_and_served_on_its_own_port_without_root(name):
    (port,) = container(name)["ports"]
    service = MANIFESTS["Service", name]["spec"]
    assert service["selector"] == PODS[name]["metadata"]["labels"]
    assert service["ports"] == [{"name": port["name"], "port": port["containerPort"]}]
    for probe in (container(name)["livenessProbe"], container(name)["readinessProbe"]):
        assert "exec" in probe or (probe.get("httpGet") or probe["tcpSocket"])["port"] == port["name"]
    assert PODS[name]["spec"]["securityContext"]["runAsNonRoot"]


@pytest.mark.parametrize("name", ["gateway", "flower", "embed-worker", "generate-worker"])
def test_busload_takes_a_pods_arguments_and_variables(name):
    subcommand, *flags = container(name)["args"]
    command = _build(subcommand).commands[subcommand]
    assert not command.make_context(subcommand, flags).params.get("no_auth")
    known = {each.envvar for each in command.params if each.envvar} | {"BUSLOAD_API_KEY", "HF_TOKEN"}
    assert {variable["name"] for variable in container(name)["env"]} <= known


def test_the_gateway_migrates_its_redis_before_it_starts():
    (migrate,) = PODS["gateway"]["spec"]["initContainers"]
    subcommand, *flags = migrate["args"]
    assert _build(subcommand).commands["migrate"].make_context(subcommand, flags).params["wait"]
    assert migrate["env"] == container("gateway")["env"][:1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_worker_gets_time_to_drain_and_prometheus_finds_each_replica(kind):
    variables = {variable["name"]: variable.get("value") for variable in container(f"{kind}-worker")["env"]}
    grace = float(variables.get("BUSLOAD_GRACE_PERIOD", DEFAULT_GRACE_PERIOD))
    assert PODS[f"{kind}-worker"]["spec"]["terminationGracePeriodSeconds"] >= grace + 15
    assert MANIFESTS["Service", f"{kind}-worker"]["spec"]["clusterIP"] == "None"
    assert container(f"{kind}-worker")["livenessProbe"]["httpGet"]["path"] == "/health"
    assert container(f"{kind}-worker")["readinessProbe"]["httpGet"]["path"] == "/ready"


def test_the_gpu_overlay_makes_each_worker_insist_on_a_gpu_and_changes_nothing_else(tmp_path):
    switch = shutil.copytree(DEPLOY, tmp_path / "deploy") / "kustomization.yaml"
    switch.write_text(switch.read_text().replace("#components:", "components:"))
    plain, on_gpus = kustomized(DEPLOY), kustomized(switch.parent)
    changed = {key for key in plain.keys() | on_gpus.keys() if plain.get(key) != on_gpus.get(key)}
    assert changed == {("Deployment", f"{kind}-worker") for kind in KINDS}

    for key in changed:
        kubernetes_validate.validate(on_gpus[key], "1.35", strict=True)
        (worker,) = on_gpus[key]["spec"]["template"]["spec"]["containers"]
        added = [variable for variable in worker["env"] if variable not in container(key[1])["env"]]
        assert {variable["name"]: variable["value"] for variable in added} == {
            "BUSLOAD_DEVICE": "cuda",
            "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64",
        }
        assert len(worker["env"]) == len(container(key[1])["env"]) + len(added)
        assert worker["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_the_tenants_overlay_mounts_the_file_that_the_gateway_is_told_of(tmp_path):
    switch = shutil.copytree(DEPLOY, tmp_path / "deploy") / "kustomization.yaml"
    switch.write_text(switch.read_text() + "components: [kubernetes/tenants]\n")
    deployment = kustomized(switch.parent)["Deployment", "gateway"]
    kubernetes_validate.validate(deployment, "1.35", strict=True)
    pod = deployment["spec"]["template"]["spec"]
    (gateway,) = pod["containers"]
    (path,) = (variable["value"] for variable in gateway["env"] if variable["name"] == "BUSLOAD_TENANTS_FILE")
    mounts = {mount["name"]: mount["mountPath"] for mount in gateway["volumeMounts"]}
    assert path == f"{mounts['tenants']}/tenants.json"
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]} == {"files", "tenants"}


def test_the_manual_creates_every_secret_that_a_pod_needs():
    references = [
        v["valueFrom"]["secretKeyRef"] for n in PODS for v in container(n).get("env", ()) if "valueFrom" in v
    ]
    created = re.findall(r"--from-literal=([\w-]+)=", (ROOT / "docs/kubernetes.md").read_text())
    assert {reference["key"] for reference in references if not reference.get("optional")} == set(created)
