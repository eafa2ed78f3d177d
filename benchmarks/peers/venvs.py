"""Install a peer from the pinned requirements beside this file: `python -m benchmarks.peers.venvs NAME`."""

import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from busload.errors import BusloadError

HOME = Path(__file__).parents[2] / ".peers"


def install(peer: str) -> Path:
    """The peer's `bin` folder. Installs again only when its requirements have changed."""
    requirements = Path(__file__).with_name(f"{peer}.txt")
    venv = HOME / peer
    stamp, log = venv / "installed.txt", HOME / f"{peer}.log"
    HOME.mkdir(exist_ok=True)
    with FileLock(HOME / f"{peer}.lock"):
        if not (stamp.exists() and stamp.read_text() == requirements.read_text()):
            print(f"Installing {peer} in {venv}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
            with log.open("w") as output:
                pip = [venv / "bin/python", "-m", "pip", "install", "-r", requirements]
                if subprocess.run(pip, stdout=output, stderr=output).returncode:
                    raise BusloadError(f"could not install {peer}; {log} says why")
            stamp.write_text(requirements.read_text())
    return venv / "bin"


def version(peer: str) -> str:
    """Installs it, and reads its version from its pin, which is the first."""
    first_pin = (install(peer).parent / "installed.txt").read_text().splitlines()[0]
    return first_pin.partition("==")[2]


if __name__ == "__main__":
    install(sys.argv[1])
