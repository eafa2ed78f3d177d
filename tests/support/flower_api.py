"""A running `busload flower`, seen through its HTTP API."""

from urllib.parse import quote

import httpx

from tests.support.waiting import free_port, wait_until


class Flower:
    def __init__(self, url, auth=None):
        self.url, self._auth = url, auth
        self.process = None

    @classmethod
    def start(cls, stack, auth=None, **options):
        port = free_port()
        flower = cls(f"http://127.0.0.1:{port}", auth)
        earlier = _listeners(stack.redis.client)
        flower.process = stack.start("flower", port=port, **options)
        flower.process.wait_for(lambda: _listeners(stack.redis.client) - earlier)
        return flower

    def call(self, method, path, **options):
        options = {"auth": self._auth, "timeout": 60, "trust_env": False, "verify": False, **options}
        return httpx.request(method, self.url + path, **options)

    def get(self, path, **params):
        return self.call("GET", path, params=params).raise_for_status().json()

    def post(self, path, name, **options):
        return self.call("POST", f"{path}/{quote(name, safe='')}", **options)

    def workers(self):
        """The rows of the first page, by node name."""
        return {row["hostname"]: row for row in self.get("/workers", json=1)["data"]}

    def queues(self):
        return {queue["name"]: queue for queue in self.get("/api/queues/length")["active_queues"]}

    def tasks(self):
        return self.get("/api/tasks")

    def inspected(self, node):
        """Wait until Flower has found out about a worker by itself."""

        def details():
            found = self.get("/api/workers").get(node, {})
            return {"stats", "active_queues", "registered", "conf"} <= found.keys() and found

        return wait_until(details, what=f"Flower to inspect {node}")

    def task_in(self, state, request_id):
        def task():
            found = self.tasks().get(request_id)
            return found and found["state"] == state and found

        return wait_until(task, what=f"{request_id} to be {state} in Flower")


def _listeners(redis):
    """kombu records each Flower's queue here as it subscribes."""
    return redis.smembers("_kombu.binding.celeryev")
