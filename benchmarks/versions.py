"""Today's busload beside the last release, out of git history. The same code drives both."""

import json
import pkgutil
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

from benchmarks.plan import BUILD, chosen, progress
from busload.errors import BusloadError
from tests.compatibility.releases import RELEASES, ReleasedStack, Tree
from tests.support.processes import ROOT, Stack

T = TypeVar("T")

TODAY, RELEASE = "today", chosen("release", RELEASES[-1])
# The release needs these and today does not. Without them its encoders would fall back to a slower path.
_RELEASE_PACKAGES = ("onnx", "onnxruntime", "flatbuffers", "ml_dtypes")


class Version(ReleasedStack):
    """A Redis on which every worker, gateway, command and client is of one version."""

    def __init__(self, tree: Tree, stack: Stack, clients: ProcessPoolExecutor) -> None:
        super().__init__(tree, stack)
        self._clients = clients
        with patch.object(sys, "path", [str(tree.root / "src"), *sys.path]):  # the new process inherits it
            imported = self.as_client(pkgutil.resolve_name, "busload:__file__")
        if not Path(imported).is_relative_to(tree.root):
            raise BusloadError(f"the clients of {tree.root} imported {imported}")

    def as_client(self, function: Callable[..., T], *arguments: object) -> T:
        """Call something of callers.py, in a process where `busload` is this version."""
        return self._clients.submit(function, *arguments).result()

    def command(self, *arguments: object) -> str:
        done = self.run(*arguments)
        if done.returncode:
            raise BusloadError(f"`busload {arguments[0]}` failed: {done.stderr}")
        return str(done.stdout)

    def status(self) -> Any:
        return json.loads(self.command("status", "--json"))


@contextmanager
def running(name: str, folder: Path) -> Iterator[Version]:
    """`name` is `TODAY` or `RELEASE`."""
    tree = Tree(ROOT) if name == TODAY else _released_tree()
    with ProcessPoolExecutor(1, get_context("spawn")) as clients, Stack(folder) as stack:
        yield Version(tree, stack, clients)


@contextmanager
def both_versions(folder: Path) -> Iterator[dict[str, Version]]:
    with ExitStack() as stacks:
        yield {name: stacks.enter_context(running(name, folder / name)) for name in (TODAY, RELEASE)}


def _released_tree() -> Tree:
    folder = BUILD / RELEASE
    stamp = folder / "installed"
    if not stamp.exists():
        progress(f"installing {RELEASE} in {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        Tree.of_commit(RELEASE, folder)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", "src"]
        subprocess.run([*pip, "-c", "constraints.txt", *_RELEASE_PACKAGES], cwd=folder, check=True)
        stamp.touch()
    return Tree(folder)
