"""A real primary with two replicas and three Sentinels, on loopback."""

import signal
from contextlib import contextmanager, suppress

import redis

from tests.docs.pages import steps
from tests.support.processes import ROOT, RedisServer, Stack
from tests.support.waiting import wait_until

MASTER = "busload"
# A replica's first copy is otherwise held back for five seconds, in case others ask too.
AT_ONCE = ("--repl-diskless-sync-delay", 0)


def start_replica(folder, primary, *options, **settings):
    return RedisServer(folder, *AT_ONCE, "--replicaof", "127.0.0.1", primary.port, *options, **settings)


def wait_for_replicas(primary, count):
    def have_acknowledged():
        pipeline = primary.client.pipeline(transaction=False)
        return pipeline.publish("anyone", "").wait(count, 200).execute()[-1] >= count

    wait_until(have_acknowledged, what=f"{count} replicas")


def documented_celery_app(sentinel_ports, password="", sentinel_password=None):
    """A stock app, made by the manual's own code."""
    [step] = [step for step in steps(ROOT / "docs/failover.md") if step.language == "python"]
    exec(step.code, names := {})
    return names["make_app"]([f"127.0.0.1:{port}" for port in sentinel_ports], password, sentinel_password)


class Sentinel(RedisServer):
    def __init__(self, folder, primary_port, *lines, options=()):
        folder.mkdir(parents=True)
        self._config = folder / "sentinel.conf"
        self._config.write_text("\n".join([f"sentinel monitor {MASTER} 127.0.0.1 {primary_port} 2", *lines]))
        super().__init__(folder, "--appendonly", "no", *options, "--sentinel")

    def start(self):
        if self._config not in self._command:
            self._command.insert(1, self._config)
        super().start()

    def view(self, replica_count=2):
        """The primary's port as it sees it, and whether it knows enough to replace it."""
        with suppress(redis.RedisError):
            master = self.client.sentinel_master(MASTER)
            replicas, peers = self.client.sentinel_slaves(MASTER), self.client.sentinel_sentinels(MASTER)
            are_well = [
                node["flags"] in ("master", "slave", "sentinel") for node in (master, *replicas, *peers)
            ]
            are_linked = [replica["master-link-status"] == "ok" for replica in replicas]
            return master["port"], len(are_well) == 3 + replica_count and all(are_well + are_linked)
        return None, False


class SentinelStack(Stack):
    """`redis` is whichever node was the primary at the last `settle`."""

    def __init__(self, folder, query="", down_after_ms=2000, replica_count=2, **settings):
        super().__init__(folder, *AT_ONCE, **settings)
        numbers = range(1, replica_count + 1)
        replicas = [start_replica(folder / f"replica-{n}", self.redis, **settings) for n in numbers]
        self.nodes = [self.redis, *replicas]
        wait_for_replicas(self.redis, replica_count)
        lines = [f"sentinel down-after-milliseconds {MASTER} {down_after_ms}"]
        lines += [f"sentinel failover-timeout {MASTER} 5000", f"sentinel parallel-syncs {MASTER} 2"]
        self.sentinels = [Sentinel(folder / f"sentinel-{n}", self.redis.port, *lines) for n in range(3)]
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"sentinel://{hosts}/0?master={MASTER}{query}"

    def __exit__(self, *_):
        super().__exit__()
        for server in (*self.sentinels, *self.nodes):
            server.kill()

    @contextmanager
    def cut_off_from_replicas(self):
        """For a primary that is killed inside the block: its replicas cannot log in to it again."""
        replicas = [node.client for node in self.nodes if node is not self.redis]
        for replica in replicas:
            replica.config_set("masteruser", "nobody", "masterauth", "wrong")
        self.redis.client.client_kill_filter(_type="slave")
        yield
        for replica in replicas:
            replica.config_set("masteruser", "", "masterauth", "")

    def wait_for_failover(self):
        """Until every Sentinel that runs names another primary. Returns the old one."""
        old = self.redis

        def agreed():
            ports = {sentinel.view()[0] for sentinel in self.sentinels if sentinel.process.alive}
            return next((node for node in self.nodes if {node.port} == ports and node is not old), None)

        self.redis = wait_until(agreed, what="a failover")
        return old

    def settle(self):
        """Bring back what is down, and wait until any one node may fail again."""
        for server in (*self.nodes, *self.sentinels):
            if server.process.alive:
                server.process.signal(signal.SIGCONT)
            else:
                server.start()

        def agreed():
            views = {sentinel.view(len(self.nodes) - 1) for sentinel in self.sentinels}
            return next((node for node in self.nodes if views == {(node.port, True)}), None)

        self.redis = wait_until(agreed, 120, "the Sentinels to know every node")
        wait_for_replicas(self.redis, len(self.nodes) - 1)
