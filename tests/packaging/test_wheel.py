"""What users install is what is in the tree, and works away from it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PLACES = {
    "src/": "",
    "producers/": "busload/producers/",
    "batching/": "busload/batching/",
    "workers/": "busload/workers/",
}


def run(*command, cwd, **options):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(
        "venv/bin/pip",
        "install",
        "-q",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        requirement,
        cwd=folder,
    )
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def files():
    return run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()


@pytest.fixture(scope="module")
def wheel(files, tmp_path_factory):
    # Built from a copy, since setuptools would add whatever an earlier build left in the tree.
    copy = tmp_path_factory.mktemp("tree")
    for name in files:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    run(sys.executable, "-m", "build", "--wheel", cwd=copy)
    return next((copy / "dist").glob("*.whl"))


def test_the_wheel_holds_exactly_the_source_tree(files, wheel):
    expected = {
        place + name.removeprefix(folder): (ROOT / name).read_bytes()
        for name in files
        for folder, place in PLACES.items()
        if name.startswith(folder) and not (ROOT / name).is_symlink()
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert sorted(packed) == sorted(expected)
    assert packed == expected


def test_the_installed_wheel_embeds_a_text(wheel, stack, tmp_path):
    programs = install(tmp_path, f"{wheel}[worker]")
    command = [programs / "busload", "worker", "--embed", "sentence-transformers/all-MiniLM-L6-v2"]
    stack.ready(stack.spawn([*command, "--metrics-port", "0"], cwd=tmp_path))
    (tmp_path / "in.txt").write_text("The bus leaves when it is full.\n")
    run(programs / "busload", "embed", "in.txt", "-o", "out.jsonl", cwd=tmp_path, env=os.environ | stack.env)
    vector = json.loads((tmp_path / "out.jsonl").read_text())["embedding"]
    assert len(vector) == 384
    assert sum(number**2 for number in vector) == pytest.approx(1, abs=0.01)


def test_a_base_install_from_git_submits_without_torch(stack, tmp_path):
    programs = install(tmp_path, f"git+{ROOT.as_uri()}")
    stack.cheap()
    script = (
        "import busload, importlib.util;"
        "print(busload.Client().embed('a').result(60).vectors.shape, importlib.util.find_spec('torch'))"
    )
    assert run(programs / "python", "-c", script, cwd=tmp_path, env=os.environ | stack.env) == "(1, 8) None\n"
    refusal = subprocess.run([programs / "busload", "worker", "--embed", "x"], capture_output=True, text=True)
    assert "[worker] extra" in refusal.stderr
    assert "Traceback" not in refusal.stderr


def test_the_hint_for_a_missing_extra_works_away_from_any_checkout(wheel, tmp_path):
    programs = install(tmp_path, wheel)
    refusal = subprocess.run([programs / "busload", "flower"], capture_output=True, text=True)
    command = shlex.split(refusal.stderr.partition("extra: ")[2])
    run(*command, "-c", ROOT / "constraints.txt", cwd=tmp_path)
    assert "Name: flower" in run(programs / "pip", "show", "flower", cwd=tmp_path)
