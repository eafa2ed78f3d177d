"""Every public name of a release still exists, and means the same. Additions are free."""

import re
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility import sources
from tests.compatibility.releases import ReleasedStack, Tree, latest_release_only
from tests.compatibility.surface import describe_commands, describe_exports
from tests.compatibility.traffic import lost
from tests.support.gateway import KEY, start_gateway
from tests.support.processes import ROOT, Stack

pytestmark = latest_release_only

TODAY = Tree(ROOT)

# The defaults that CHANGELOG.md says have changed, and a variable that is read by the settings alone.
CHANGED = re.compile(r"(embed|classify)(_file)?/parameters/(--|--no-)?truncate/default |/--adapter/variable ")
# A worker's kind flags may now repeat. Their variables are read by the settings alone.
REPEATED = re.compile(
    r"/worker/parameters/--\w+/repeats was False|--(embed|generate|rerank|classify|task)/variable "
    r"|/settings/\w+ was 'None', and is '\[\]'"
)
# A job's option may be a key of a `TypedDict`, which shows no default.
UNSHOWN = re.compile(r"_file/parameters/\w+/default was '\w+', and is '\(missing\)'")

# (method, path, httpx's arguments)
CALLS = [
    ("POST", "/v1/embeddings", {"json": {"input": "a bus"}}),
    ("POST", "/v1/completions", {"json": {"prompt": "the bus"}}),
    ("POST", "/v1/chat/completions", {"json": {"messages": [{"role": "user", "content": "hi"}]}}),
    ("GET", "/v1/models", {}),
    ("GET", "/health", {}),
    ("GET", "/ready", {}),
    ("POST", "/v1/embeddings", {"json": {}}),
    ("POST", "/v1/embeddings", {"json": {"input": ["a bus", ""]}}),
    ("POST", "/v1/embeddings", {"json": {"input": "!nan"}}),
    ("POST", "/v1/embeddings", {"json": {"input": "!raise"}}),
    ("POST", "/v1/embeddings", {"json": {"input": ["a"] * 2049}}),
    ("POST", "/v1/embeddings", {"json": {"input": "a bus", "model": "nobody"}}),
    ("POST", "/v1/embeddings", {"json": {"input": "a bus", "fingerprint": "another"}}),
    ("GET", "/v1/embeddings", {}),
    ("GET", "/v1/requests/nothing", {}),
    ("GET", "/v1/batches/nothing", {}),
    ("GET", "/v1/nothing", {}),
    ("GET", "/v1/models", {"headers": {"authorization": "Bearer wrong"}}),
]


def newly_required(released, today, path=""):
    """What a caller must pass today, and did not have to."""
    if not (isinstance(released, dict) and isinstance(today, dict)):
        return []
    added = [
        f"{path}/{name}" for name in today.get("required", ()) if name not in released.get("required", ())
    ]
    return added + [
        name for key in released for name in newly_required(released[key], today.get(key), f"{path}/{key}")
    ]


def breaks(released, today):
    losses = lost(released, today, ignoring={"required"})
    losses = [loss for loss in losses if not any(each.search(loss) for each in (CHANGED, REPEATED, UNSHOWN))]
    return losses + newly_required(released, today)


def test_exported_names_keep_their_signatures_and_attributes(release):
    released = release.call(describe_exports)
    assert "priority" in released["Client"]["members"]["embed"]["parameters"]
    assert released["AsyncHandle"]["members"]["result"]["is a coroutine function"]
    assert breaks(released, TODAY.call(describe_exports)) == []


def test_the_imports_that_the_release_taught_still_work(release):
    statements = sources.taught_imports(release)
    assert "from busload import Client" in statements
    for statement in statements:
        exec(statement, {})


def test_commands_keep_their_flags_defaults_and_variables(release):
    released, today = release.call(describe_commands), TODAY.call(describe_commands)
    assert released["commands"]["dead"]["commands"]["list"]["parameters"]["--json"]["variable"]
    assert "BUSLOAD_LEASE" in released["settings"]
    assert breaks(released, today) == []

    # Some variables are read by name, and have no flag.
    named = {text for text in sources.strings(release) if text.startswith("BUSLOAD_") and text.isidentifier()}
    assert "BUSLOAD_API_KEY" in named
    assert named - {"BUSLOAD_"} - sources.strings(TODAY) - today["settings"].keys() == set()


def test_every_error_code_is_still_given_to_an_error(release):
    codes = sources.error_codes(release)
    assert codes >= {"overloaded", "poison", "bad_row", "duplicate_custom_id", "backend_refused"}
    assert codes - sources.error_codes(TODAY) == set()


def observe(stack):
    """What a gateway and two workers of one version show over HTTP."""
    workers = [stack.cheap(kind, wait=False) for kind in ("embed", "generate")]
    gateway = start_gateway(stack, key=KEY)
    urls = {"gateway": gateway.url}
    urls["embed worker"], urls["generate worker"] = (stack.ready(worker).metrics_url for worker in workers)
    replies = [gateway.http.request(method, path, **arguments) for method, path, arguments in CALLS]
    probes = ["/health", "/ready", "/metrics"]
    return SimpleNamespace(
        replies=[{"status": reply.status_code, "body": reply.json()} for reply in replies],
        routes=routes_in(gateway.http.get("/openapi.json").json()),
        probes={
            name: [gateway.http.get(url + path).status_code for path in probes] for name, url in urls.items()
        },
        metrics={name: metrics_in(gateway.http.get(f"{url}/metrics").text) for name, url in urls.items()},
    )


def routes_in(document):
    """Each route's methods, with their parameters and statuses."""
    return {
        path: {
            method: {
                "parameters": {each["name"]: each["in"] for each in operation.get("parameters", ())},
                "statuses": dict.fromkeys(operation["responses"], True),
            }
            for method, operation in operations.items()
        }
        for path, operations in document["paths"].items()
    }


def metrics_in(page):
    """Each of busload's series, with its type and the names of its labels."""
    return {
        sample.name: {"type": family.type, "labels": dict.fromkeys(sample.labels, True)}
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name.startswith("busload_")
    }


@pytest.fixture(scope="module")
def served(release, shared_stack, tmp_path_factory):
    """The release as observed, and today's. They have a Redis each, so that neither answers for the other."""
    with Stack(tmp_path_factory.mktemp("released")) as stack:
        return observe(ReleasedStack(release, stack)), observe(shared_stack)


def test_every_route_is_still_served(served):
    released, today = served
    assert "post" in released.routes["/v1/batches/{id}/cancel"]
    assert lost(released.routes, today.routes) + lost(released.probes, today.probes) == []


def test_calls_get_the_same_replies_and_bad_ones_the_same_status_and_code(served):
    released, today = served
    assert {reply["status"] for reply in released.replies} >= {200, 400, 401, 404, 405, 409, 500}
    assert lost(released.replies, today.replies, ignoring={"id", "created", "message", "timing"}) == []


def test_every_metric_keeps_its_name_type_and_labels(release, served):
    released, today = served
    assert "busload_first_token_seconds_bucket" in released.metrics["generate worker"]
    assert lost(released.metrics, today.metrics) == []

    # A GPU's metrics are exported only beside one.
    names = {text.removeprefix("busload_") for text in sources.strings(release)}
    gpu_metrics = {name for name in names if name.startswith("gpu_")}
    assert gpu_metrics and gpu_metrics <= sources.strings(TODAY)
