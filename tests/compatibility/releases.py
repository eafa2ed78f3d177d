"""Released versions of busload, taken out of git history."""

import compileall
import inspect
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from tests.support.processes import ROOT, Stack

# A release adds its commit here.
RELEASES = [
    "cb74db6",
    "ed279bf",
]
# Stored data is opened from every release. Programs are held to the latest, which kept what came before.
latest_release_only = pytest.mark.parametrize("release", RELEASES[-1:], indirect=True, scope="session")

# Runs one function, and then shows where each module of busload came from.
_CALL = """
import json, pathlib, sys
import busload

{source}

_, arguments, reply = sys.argv
value = {name}(*json.loads(arguments))
files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "busload"]
pathlib.Path(reply).write_text(json.dumps([value, files]))
"""


class Tree:
    """The files of one version of busload, and a way to run code on them."""

    def __init__(self, root, commit=None):
        self.root, self.commit = root.resolve(), commit

    @classmethod
    def of_commit(cls, commit, folder):
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.fail(
                f"the release {commit} is not in this repository's history; run the tests in a git clone, "
                f"and if it is shallow, run `git fetch --unshallow` ({archive.stderr.decode().strip()})",
                pytrace=False,
            )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for package in ("src", "batching", "producers", "workers"):
            compileall.compile_dir(folder / package, quiet=1)  # once, and not in each process
        tree = cls(folder, commit)
        tree.call(_import_a_worker)
        return tree

    def environment(self, variables):
        """`variables`, with this version ahead of the installed one."""
        paths = [str(self.root / "src"), variables.get("PYTHONPATH")]
        return variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def call(self, function, *arguments, env=None):
        """`function(*arguments)` in a process that imports this version, and no module of any other.

        Only the function's source travels: `busload` is its one global, and it imports the rest itself.
        Its arguments and its value travel as JSON, with a path as its text.
        """
        program = _CALL.format(source=textwrap.dedent(inspect.getsource(function)), name=function.__name__)
        with tempfile.NamedTemporaryFile() as reply:
            done = subprocess.run(
                [sys.executable, "-c", program, json.dumps(arguments, default=os.fspath), reply.name],
                cwd=self.root,
                env=os.environ | self.environment(env or {}),
                capture_output=True,
                text=True,
                timeout=240,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            value, files = json.load(reply)
        strays = [file for file in files if file and not Path(file).resolve().is_relative_to(self.root)]
        assert not strays, f"these modules are not from {self.root}"
        return value


def _import_a_worker():
    from pathlib import Path

    from tests.support import cheap

    assert Path(cheap.__file__).is_relative_to(Path.cwd()), cheap.__file__


class ReleasedStack(Stack):
    """Another stack's Redis and folder, where all that is started is the release's.

    old.cheap("generate")          a released worker, around the release's own cheap engine
    old.run("dead", "list")        a released command; `start`, `worker` and `start_gateway(old)` too
    old.call(function, "a bus")    the function, in which `busload.Client()` is the released client

    Today's code cannot read what the release stores, so nothing here does.
    """

    def __init__(self, release, stack):
        # Shared with `stack`, which ends these processes along with its own.
        vars(self).update(vars(stack))
        self.release = release

    def spawn(self, command, env=None, cwd=None):
        return super().spawn(command, self.release.environment(env or {}), self.release.root)

    def run(self, *arguments, env=None, **run_options):
        environment = self.release.environment(env or {})
        return super().run(*arguments, env=environment, cwd=self.release.root, **run_options)

    def call(self, function, *arguments):
        return self.release.call(function, *arguments, env=self.env)

    def ready(self, process):
        """Wait until a worker's /ready says so, and note its `metrics_url`."""
        process.metrics_url = process.wait_for(lambda: _url_if_ready(process.pid))
        return process

    def survey(self):
        raise NotImplementedError('ask the release itself, as in `old.run("status", "--json")`')


def _url_if_ready(pid):
    with suppress(psutil.Error, OSError):
        for socket in psutil.Process(pid).net_connections("tcp"):
            if socket.status == psutil.CONN_LISTEN:
                url = f"http://127.0.0.1:{socket.laddr.port}"
                with urlopen(f"{url}/ready", timeout=5):
                    return url
    return None
