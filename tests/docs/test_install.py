"""The manual's install command works with the pip that this Python ships."""

import subprocess
import sys

import pytest

from tests.docs.pages import steps
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow


def test_busload_installs_with_its_extras_from_a_git_url(tmp_path):
    [step] = [step for step in steps(ROOT / "docs/install.md") if "git+file" in step.code]
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    # With our own packages in sight, pip resolves every extra and yet downloads no torch.
    [packages] = venv.glob("lib/python*/site-packages")
    ours = [path for path in sys.path if path.endswith("site-packages")]
    (packages / "borrowed.pth").write_text("\n".join(ours))

    script = f"source {venv}/bin/activate\n{step.code}"
    done = subprocess.run(["bash", "-e", "-c", script], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    for package in ("torch", "fastapi", "flower", "pyarrow"):
        assert f"Requirement already satisfied: {package}" in done.stdout
    assert (packages / "busload/workers/__init__.py").exists()
    assert subprocess.check_output([venv / "bin/busload", "--version"], text=True).startswith("busload ")
