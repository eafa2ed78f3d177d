"""Reads the compose file with the real Compose, and runs its services as local processes.

Only what a container gives is replaced: an address by a free port on loopback, and a volume by a folder.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.processes import BUSLOAD, ROOT, Process
from tests.support.waiting import free_port


def compose(*arguments, dotenv=""):
    """Neither the developer's .env nor their variables have a say."""
    program = shutil.which("docker-compose", path=f"{ROOT}/.tools/bin:{os.environ['PATH']}")
    assert program, "docker-compose is not installed; `make test` installs it"
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(dotenv)
        file.flush()
        command = [program, "--env-file", file.name, "-f", "docker-compose.yml", *arguments]
        done = subprocess.run(command, cwd=ROOT, env={"HOME": Path.home()}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def services(*arguments, dotenv=""):
    text = compose(*arguments, "config", "--format", "json", dotenv=dotenv)
    return json.loads(text.replace("$$", "$"))["services"]


def seconds(duration):
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))


class Replica(Process):
    def __init__(self, command, check, port, log_path, env):
        super().__init__(command, log_path, env, cwd=log_path.parent)
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self._check, self._env = check, os.environ | env

    def healthy(self):
        return subprocess.run(self._check, env=self._env, capture_output=True).returncode == 0


class LocalCompose:
    def __init__(self, folder, dotenv=""):
        self.services = services(dotenv=dotenv)
        self.replicas = {}
        self._folder = folder

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for replica in self.everything():
            replica.kill()

    def __getitem__(self, name):
        return self.replicas[name][0]

    def everything(self):
        return [replica for replicas in self.replicas.values() for replica in replicas]

    def up(self, scale):
        """Start `scale[name]` replicas of each service once those it depends on are healthy, and wait."""
        for name, count in scale.items():
            for needed in self.services[name].get("depends_on", ()):
                if needed not in self.replicas:
                    self.up({needed: 1})
            self.replicas[name] = [self._start(name, number) for number in range(count)]
        for name in scale:
            for replica in self.replicas[name]:
                if "healthcheck" in self.services[name]:
                    replica.wait_for(lambda it=replica: it.healthy() or time.sleep(0.5), timeout=240)
                else:
                    assert replica.wait() == 0, replica.log

    def _start(self, name, number):
        service, port = self.services[name], free_port()
        mounts = self._mounts(service)
        if "healthcheck" not in service:  # it runs to its end
            env = {key: self._with_local_redis(value) for key, value in service["environment"].items()}
            return Process([*BUSLOAD, *service["command"]], self._folder / f"{name}.log", env)
        style, *check = service["healthcheck"]["test"]
        own_port = re.search(r"(?:127\.0\.0\.1:|-p )(\d+)", " ".join(check))[1]

        def local(text):
            if "redis" in self.replicas and name != "redis":
                text = self._with_local_redis(text)
            text = re.sub(rf"(^|127\.0\.0\.1:|-p ){own_port}\b", rf"\g<1>{port}", text)
            return mounts.get(text, text).replace("0.0.0.0", "127.0.0.1")

        command, check = [local(word) for word in service["command"]], [local(word) for word in check]
        env = {key: local(value) for key, value in service["environment"].items()}
        if "build" in service:
            command, check = self._in_image(service["build"]["target"], command, check, env)
        else:
            config = (ROOT / "deploy/redis.conf").read_text().splitlines()
            (copy := self._folder / "redis.conf").write_text(
                "\n".join(" ".join(map(local, line.split())) for line in config)
            )
            command[command.index(str(ROOT / "deploy/redis.conf"))] = copy
        check = ["sh", "-c", *check] if style == "CMD-SHELL" else check
        return Replica(command, check, port, self._folder / f"{name}-{number}.log", env)

    def _with_local_redis(self, text):
        return text.replace("@redis:6379/", f"@127.0.0.1:{self['redis'].port}/")

    def _in_image(self, target, arguments, check, env):
        """What stands for the entry point and the health check of one of our images."""
        assert check[0] == "probe"
        return [*BUSLOAD, *arguments], [sys.executable, ROOT / "deploy/probe.py", *check[1:]]

    def _mounts(self, service):
        """What stands for each path that the service mounts."""
        mounts = {}
        for volume in service.get("volumes", ()):
            path = self._folder / volume["source"]  # a bind mount's source is absolute
            if volume["type"] == "volume":
                path.mkdir(exist_ok=True)
            mounts[volume["target"]] = str(path)
        return mounts
