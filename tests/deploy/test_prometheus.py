"""The shipped rules and dashboard, against promtool and a real Prometheus that scrapes a live stack."""

import json
import math
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from busload import Client
from tests.support.gateway import KEY, start_gateway
from tests.support.processes import ROOT
from tests.support.scrapes import Scrape
from tests.support.waiting import free_port, wait_until

CONFIG = ROOT / "deploy/prometheus/prometheus.yml"
RULES = ROOT / "deploy/prometheus/alerts.yml"
RULE_TESTS = ROOT / "tests/deploy/alerts_test.yml"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/busload.json").read_text())
QUERIES = [(p["title"], target["expr"]) for p in DASHBOARD["panels"] for target in p.get("targets", ())]
GPU_SOURCE = (ROOT / "workers/monitoring/gpu.py").read_text()
GPU_METRICS = {f"busload_{name}" for name in re.findall(r'"(gpu_\w+)"', GPU_SOURCE)}


def program(name):
    assert shutil.which(name), f"{name} is not installed; `make test` installs it"
    return name


def promtool(*arguments, **options):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def metrics_in(text):
    return set(re.findall(r"\bbusload_[a-z_]+", text))


class Prometheus:
    """The shipped configuration, with these processes in the place of what Compose's DNS would find."""

    def __init__(self, stack, targets):
        self.urls = [url for urls in targets.values() for url in urls]
        shipped = shutil.copytree(CONFIG.parent, stack.folder / "prometheus")
        config = yaml.safe_load(CONFIG.read_text().replace("#authorization:", "authorization:"))
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        for job in config["scrape_configs"]:
            urls = [url for name in job.pop("dns_sd_configs")[0]["names"] for url in targets[name]]
            job["static_configs"] = [{"targets": [url.removeprefix("http://") for url in urls]}]
        text = yaml.safe_dump(config, default_flow_style=None, sort_keys=False)
        (shipped / CONFIG.name).write_text(text.replace("authorization:", "#authorization:"))
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--storage.tsdb.path={stack.folder / 'tsdb'}", f"--web.listen-address={address}"]
        variables = {"PROMETHEUS_API_KEY": KEY, "TMPDIR": str(stack.folder)}
        script = shutil.copy(ROOT / "deploy/prometheus.sh", stack.folder)
        process = stack.spawn(["sh", script, *flags], variables)
        process.wait_for(lambda: "ready to receive web requests" in process.log)
        self._http = httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False)

    def get(self, path, **parameters):
        reply = self._http.get(path, params=parameters)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def values(self, expression, model=".*"):
        query = expression.replace("$model", model).replace("$__rate_interval", "5m")
        values = (float(series["value"][1]) for series in self.get("/query", query=query)["result"])
        return [value for value in values if math.isfinite(value)]

    def panel(self, title, model):
        return self.values(next(expression for name, expression in QUERIES if name == title), model)


@pytest.fixture(scope="module")
def prometheus(shared_stack):
    """Two keyed gateways, two embedders and a generator; and two requests for a model with no worker."""
    stack = shared_stack
    kinds = [("embed", "cheap"), ("embed", "cheap"), ("generate", "cheap-llm"), ("embed", "idle")]
    workers = [stack.cheap(kind, name, wait=False) for kind, name in kinds]
    gateways = [start_gateway(stack, key=KEY).url for _ in range(2)]
    *urls, _ = [stack.ready(worker).metrics_url for worker in workers]
    workers[-1].stop()
    prometheus = Prometheus(
        stack,
        {"gateway": gateways, "worker": urls[:1], "embed-worker": urls[1:2], "generate-worker": urls[2:]},
    )

    with Client(stack.url) as client:
        for _ in range(2):
            client.embed("waits", model="idle")

        def work_is_seen_by_all():
            client.embed(["fine", "!raise"], model="cheap").result(60)
            client.generate("a", max_tokens=3).result(60)
            scraped_often = prometheus.values("count(count_over_time(up[5m]) >= 3 and up == 1)")
            return scraped_often == [len(prometheus.urls)]

        wait_until(work_is_seen_by_all)
    return prometheus


def test_promtool_accepts_the_configuration_and_every_alert_passes_its_unit_test():
    promtool("check", "config", CONFIG)
    promtool("test", "rules", RULE_TESTS)

    cases = [
        case for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for case in test["alert_rule_test"]
    ]
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    assert {case["alertname"] for case in cases if case.get("exp_alerts")} == {
        r["alert"] for r in group["rules"]
    }


def test_promtool_finds_nothing_to_object_to_in_any_page_of_metrics(prometheus):
    for url in prometheus.urls:
        promtool("check", "metrics", input=Scrape(url, KEY).text)


def test_every_dashboard_query_has_data_unless_it_needs_a_gpu(prometheus):
    empty = {title for title, expression in QUERIES if not prometheus.values(expression)}
    assert empty == {"GPU use", "GPU memory in use"}


def test_two_gateways_do_not_double_a_queue(prometheus):
    assert prometheus.panel("Requests in line", "idle") == [2]
    assert prometheus.panel("Models loaded", "cheap") == [2]
    assert prometheus.panel("Most workers wanted", "idle") == [1]


def test_the_rules_see_the_model_that_has_no_worker(prometheus):
    def alerted():
        alerts = [alert["labels"] for alert in prometheus.get("/alerts")["alerts"]]
        return [labels["model"] for labels in alerts if labels["alertname"] == "BusloadNoWorker"]

    wait_until(lambda: alerted() == ["idle"])


def test_the_dashboard_rules_and_manual_name_only_real_metrics_and_the_manual_names_all(prometheus):
    exported = metrics_in(" ".join(prometheus.get("/label/__name__/values"))) | GPU_METRICS
    assert metrics_in(json.dumps(DASHBOARD) + RULES.read_text()) <= exported

    families = {re.sub(r"_(bucket|sum|count)$", "", name) for name in exported}
    assert metrics_in((ROOT / "docs/reference/monitoring.md").read_text()) == families
