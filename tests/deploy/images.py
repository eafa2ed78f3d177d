"""Our images, built by buildah, and the compose file's services run inside them.

A container here is a chroot with the image's user and environment. It shares this machine's network.
"""

import json
import os
import subprocess
from contextlib import suppress

import psutil

from tests.deploy.compose import LocalCompose
from tests.support.processes import ROOT

STORE = (ROOT / ".tools/images").resolve()
BUILDAH = ["buildah", "--root", STORE / "layers", "--runroot", STORE / "run"]
# How this machine reaches the model hub.
INHERITED = ("HF_HUB_", "HF_ENDPOINT", "HTTPS_PROXY", "NO_PROXY")


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def buildah(*arguments):
    return output_of(*BUILDAH, *arguments)


def build():
    output_of(ROOT / "scripts/build-images.sh", STORE)


def described(target):
    """The image's configuration and history, in OCI's format."""
    return json.loads(buildah("inspect", "--type", "image", f"busload-{target}"))["OCIv1"]


def in_container(target, *command, env=None, flags=()):
    """The command line that runs `command` in a new container of the image. `flags` are buildah's."""
    container = buildah("from", "--pull-never", f"busload-{target}")
    inherited = {name: value for name, value in os.environ.items() if name.upper().startswith(INHERITED)}
    variables = [f"--env={name}={value}" for name, value in (inherited | (env or {})).items()]
    return [*BUILDAH, "run", "--isolation", "chroot", *flags, *variables, container, "--", *command]


def entry_point(target, *arguments, env=None):
    return in_container(target, *described(target)["config"]["Entrypoint"], *arguments, env=env)


def main_process(replica):
    """The entry point itself, below buildah's own processes."""
    children = psutil.Process(replica.pid).children(recursive=True)
    return next(child for child in children if child.name() == "busload")


class ImageCompose(LocalCompose):
    """Only Redis is a local process. A volume is the image's own folder, with the owner that it would get."""

    def __exit__(self, *_):
        # They are in sessions of their own, so killing buildah's process group would leave them running.
        for replica in self.everything():
            with suppress(psutil.NoSuchProcess, StopIteration):
                main_process(replica).kill()
        super().__exit__()

    def _in_image(self, target, arguments, check, env):
        return entry_point(target, *arguments, env=env), in_container(target, *check)

    def _mounts(self, service):
        return {} if "build" in service else super()._mounts(service)
