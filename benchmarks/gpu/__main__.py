"""Run each part within its time, whatever became of those before it."""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psutil

from benchmarks.gpu.commands import run_module
from benchmarks.gpu.document import Document, Section, verbatim
from benchmarks.gpu.host import Host
from benchmarks.gpu.parts import GIB, Parts
from benchmarks.plan import BUILD
from benchmarks.shapes import SHAPES

# When each part must have ended, as a share of the whole time. What one leaves goes to the next.
ENDS = {"Downloads": 0.2, "Tests": 0.38, "Doctor": 0.55, "Embedding": 0.7, "Generation": 0.985}

NO_GPU = (
    "**There is no GPU here that torch can use, so nothing was run.** Check that `nvidia-smi` works, and "
    "that torch is a CUDA build. `--device cpu` tries the command without one."
)
ON_A_CPU = "**This ran on a CPU, at tiny sizes. It says nothing of any GPU, and its figures mean nothing.**"


def main() -> int:
    arguments = _parse()
    for name in [name for name in os.environ if name.startswith(("BUSLOAD_", "TRITON_INTERPRET"))]:
        del os.environ[name]
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # As for Ctrl-C, which ends the parts' processes too.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    document = Document(arguments.output, dict.fromkeys(ENDS, Section("not reached")))
    try:
        is_good = asyncio.run(_fill(document, arguments))
    except KeyboardInterrupt:
        is_good = False
    print(f"The report is {document.path}")
    return 0 if is_good else 1


async def _fill(document: Document, arguments: argparse.Namespace) -> bool:
    start = time.monotonic()
    deadlines = {title: start + 60 * arguments.minutes * share for title, share in ENDS.items()}
    ended = await run_module("benchmarks.gpu.host", deadline=deadlines["Downloads"])
    if ended.status != 0:
        return _give_up(
            document, f"**torch could not examine this machine.**\n\n{verbatim(ended.last_lines)}"
        )
    host = Host.model_validate_json(ended.output.splitlines()[-1])
    document.opening = _describe(host)
    if arguments.device == "cpu":
        document.opening += f"\n\n{ON_A_CPU}"
    elif host.free_gpu_bytes is None:
        return _give_up(document, NO_GPU)

    named = {kind: model for kind in ("embed", "generate") if (model := getattr(arguments, kind))}
    device = "cuda:0" if arguments.device == "cuda" else "cpu"
    parts = Parts(device, host.free_gpu_bytes or psutil.virtual_memory().available, named)
    run = partial(_run_part, document, deadlines)
    await run("Downloads", parts.downloads)
    os.environ["HF_HUB_OFFLINE"] = "1"
    await run("Tests", parts.tests)
    await run("Doctor", parts.doctor)
    await run("Embedding", partial(parts.benchmark, "embed"))
    await run("Generation", partial(parts.benchmark, "generate"))
    return all(section.is_good for section in document.sections.values())


async def _run_part(
    document: Document, deadlines: dict[str, float], title: str, part: Callable[[float], Awaitable[Section]]
) -> None:
    start = time.monotonic()
    print(f"{title}, for at most {deadlines[title] - start:.0f} s", flush=True)
    document.put(title, Section("not finished"))
    section = await part(deadlines[title])
    outcome = f"{section.outcome} ({time.monotonic() - start:.0f} s)"
    document.put(title, section._replace(outcome=outcome))
    print(f"  {outcome}", flush=True)


def _give_up(document: Document, reason: str) -> bool:
    document.opening, document.sections = f"{reason}\n\n{document.opening}".strip(), {}
    document.write()
    print(reason.replace("**", ""), file=sys.stderr)
    return False


def _describe(host: Host) -> str:
    machine = host.machine
    gpus = [device for device in machine.devices if device.startswith("cuda")]
    free = f". The first is used, and has {(host.free_gpu_bytes or 0) / GIB:.0f} GiB free"
    facts = {
        "Date": f"{datetime.now(UTC).date()}, at commit {host.commit}",
        "GPU": "; ".join(gpus) + free if gpus else "none",
        "Driver": machine.driver or "none",
        "CUDA": machine.cuda or "none",
        "Host": f"{host.processor} ({machine.system})",
        "Versions": ", ".join(f"{name} {version}" for name, version in machine.versions.items()),
    }
    return "\n".join(f"- {name}: {fact}" for name, fact in facts.items())


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description="Run the GPU's tests, doctor and the benchmarks, and write one report. It needs only the "
        "worker's packages and pytest. The exit status is 1 if a part fails or is cut short; a missed target "
        f"is only reported. The shapes have seeded weights: {', '.join(SHAPES)}.",
    )
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the command, at tiny sizes")
    for kind in ("embed", "generate"):
        add(f"--{kind}", metavar="MODEL", help="measure this hub id, folder or shape (default: a shape)")
    add("--minutes", type=float, default=8, help="the time for the whole (default: 8)")
    default = BUILD.with_name("gpu-report.md")
    add("--output", type=Path, default=default, metavar="FILE", help="default: build/gpu-report.md")
    arguments = parser.parse_args()
    if not arguments.minutes > 0:
        parser.error("--minutes must be more than 0")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
