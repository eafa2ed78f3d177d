"""A real gateway process, and ways to call it."""

import json
from contextlib import suppress

import httpx
import jsonschema
import openai

from tests.support.waiting import free_port

KEY = "open-sesame"


def start_gateway(stack, *, key=None, **options):
    """The process, with its `url`, an `http` client and a strict `openai` client, both bearing the key."""
    port = free_port()
    options = {"port": port, "data_dir": stack.folder / "data", **options}
    gateway = stack.start("gateway", env={"BUSLOAD_API_KEY": key or ""}, **options)
    gateway.port, gateway.url = port, f"http://127.0.0.1:{port}"
    headers = {"authorization": f"Bearer {key}"} if key else {}
    gateway.http = httpx.Client(base_url=gateway.url, headers=headers, timeout=60, trust_env=False)
    gateway.openai = openai.OpenAI(
        base_url=f"{gateway.url}/v1", api_key=key or "none", max_retries=0, _strict_response_validation=True
    )

    def answers():
        with suppress(httpx.TransportError):
            return gateway.http.get("/health").is_success

    gateway.wait_for(answers)
    return gateway


def events(reply):
    """Each server-sent event of a streamed reply, as a dict of its fields, with `data` decoded."""
    event = {}
    for line in reply.iter_lines():
        name, _, value = line.partition(": ")
        if name:
            event[name] = json.loads(value) if name == "data" and value != "[DONE]" else value
        elif event:
            yield event
            event = {}


def error_of(reply, status):
    """The error in a reply, once it is known to have this status and OpenAI's shape."""
    assert reply.status_code == status, reply.text
    assert reply.json().keys() == {"error"}
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    return reply.json()["error"]


def conform(document, route, reply):
    """Stricter than the document, which leaves room to grow: a field that it does not list fails here."""
    method, path = route.split()
    described = document["paths"][path][method.lower()]["responses"][str(reply.status_code)]
    shapes = {
        name: {"additionalProperties": False, **shape} if "properties" in shape else shape
        for name, shape in document["components"]["schemas"].items()
    }
    jsonschema.validate(
        reply.json(), described["content"]["application/json"]["schema"] | {"components": {"schemas": shapes}}
    )


def hub_client(url):
    from huggingface_hub import InferenceClient, constants

    constants.HF_HUB_DISABLE_TELEMETRY = True
    return InferenceClient(url, token=KEY, timeout=60)


def cohere_client(url, key=KEY):
    from cohere import ClientV2

    return ClientV2(key, base_url=url, httpx_client=httpx.Client(timeout=60, trust_env=False))
