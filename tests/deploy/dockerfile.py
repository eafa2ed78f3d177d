"""Carries out deploy/Dockerfile without Docker, with a folder for each stage's file system.

This machine's Python stands in for the base image's. The RUN steps of the `runtime` stage, which add a user,
are the only ones left out.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from tests.support.processes import ROOT


@dataclass
class Stage:
    parent: str
    steps: list[tuple[str, str]] = field(default_factory=list)


def read_stages():
    text = re.sub(r"(?m)^\s*#.*\n", "", (ROOT / "deploy/Dockerfile").read_text()).replace("\\\n", " ")
    stages = {}
    for line in filter(str.strip, text.splitlines()):
        word, rest = line.split(maxsplit=1)
        if word == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = Stage(parent)
        else:
            stage.steps.append((word, rest))
    return stages


def steps_of(target):
    """Its steps, after those of the stages that it starts from."""
    stage = read_stages().get(target)
    return [*steps_of(stage.parent), *stage.steps] if stage else []


def settings_of(target, word):
    return [rest for step, rest in steps_of(target) if step == word]


def environment_of(target):
    return dict(pair.split("=", 1) for rest in settings_of(target, "ENV") for pair in rest.split())


def in_context(path):
    """Whether .dockerignore lets a file through. The last rule to match it or one of its folders wins."""
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line and line[0] != "#"]
    names = [str(part) for part in (Path(path), *Path(path).parents[:-1])]
    for rule in reversed(rules):
        if any(fnmatch(name, rule.lstrip("!").replace("**/", "*")) for name in names):
            return rule.startswith("!")
    return True


def install(target, folder, **arguments):
    """Run the steps that make the target's venv, and return it. Its sources are gone, as in the image."""
    (builder,) = [m[1] for rest in settings_of(target, "COPY") if (m := re.match(r"--from=(\S+)", rest))]
    root = _build(builder, folder, arguments)
    shutil.rmtree(root / "src")
    return root / "opt/venv"


def _build(name, folder, arguments):
    root = cwd = folder / name
    (base := folder / "base-image").mkdir(exist_ok=True)
    if not (base / "python").exists():
        (base / "python").symlink_to(Path(sys.executable).resolve())
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env["PATH"] = f"{base}:{os.defpath}"

    def rooted(text):
        return text.replace("/opt/venv", f"{root}/opt/venv")

    for word, rest in steps_of(name):
        match word:
            case "ENV":
                pairs = (pair.split("=", 1) for pair in rooted(rest).split())
                env |= {key: value.replace("$PATH", env["PATH"]) for key, value in pairs}
            case "ARG":
                key, default = rest.split("=", 1)
                env[key] = arguments.get(key, default)
            case "WORKDIR":
                (cwd := root / rest.lstrip("/")).mkdir(parents=True, exist_ok=True)
            case "COPY":
                _copy(shlex.split(rest), root, folder, arguments)
            case "RUN":
                done = subprocess.run(rooted(rest), shell=True, cwd=cwd, env=env, capture_output=True)
                assert done.returncode == 0, f"RUN {rest}\n{(done.stdout + done.stderr).decode()}"
            case _:
                raise AssertionError(f"{word} is not carried out here")
    return root


def _copy(words, root, folder, arguments):
    *sources, target = words
    origin = ROOT
    if sources[0].startswith("--from="):
        origin = _build(sources.pop(0).removeprefix("--from="), folder, arguments)

    def left_out(parent, names):
        return [n for n in names if origin == ROOT and not in_context(Path(parent, n).relative_to(ROOT))]

    destination = root / target.lstrip("/")
    for source in (origin / source.lstrip("/") for source in sources):
        assert not left_out(source.parent, [source.name]), f".dockerignore hides {source}"
        if source.is_dir():
            shutil.copytree(source, destination, symlinks=True, ignore=left_out, dirs_exist_ok=True)
        else:
            (destination if target.endswith("/") else destination.parent).mkdir(parents=True, exist_ok=True)
            shutil.copy(source, destination)
