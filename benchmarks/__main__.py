"""`python -m benchmarks [NAME...]` measures; `python -m benchmarks report` prints what was measured."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.figures import Results
from benchmarks.plan import BUILD, DTYPES, Plan, choose, progress
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.suite import BENCHMARKS, CPU_ONLY, measure
from benchmarks.texts import SMALL_MODELS, short_name
from busload.errors import BusloadError

PAGE = Path(__file__).parents[1] / "docs/performance.md"


def main() -> int:
    arguments = _parse()
    given = {flag: value for flag in ("device", *SMALL_MODELS) if (value := getattr(arguments, flag))}
    on_gpu = given.get("device", "cpu") != "cpu"
    stem = "quick" if arguments.quick else "results"
    path = arguments.results or BUILD / f"{'-'.join([stem, *map(short_name, given.values())])}.json"
    if arguments.names == ["report"]:
        return _report(path, arguments.images)
    for name in [name for name in os.environ if name.startswith("BUSLOAD_")]:
        del os.environ[name]  # "default settings" must mean the same on every machine
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    plan = Plan(
        folder=BUILD / "logs",
        rounds=arguments.rounds or (1 if arguments.quick else 3),
        quick=arguments.quick,
        peers=dict(arguments.peer_url),
        peer_model=arguments.peer_model,
        dtypes=list(dict.fromkeys(arguments.dtype or (DTYPES[:1] if on_gpu else DTYPES))),
        models=arguments.model,
        flags="".join(f" --{flag} {value}" for flag, value in given.items()),
    )
    for flag, value in given.items():
        choose(flag, _in_new_process(write_shape, value, plan.quick).result() if value in SHAPES else value)
    finished, failed = {}, []
    for name in arguments.names or [name for name in BENCHMARKS if not (on_gpu and name in CPU_ONLY)]:
        print(f"{name}: {BENCHMARKS[name][0]}", file=sys.stderr, flush=True)
        outcome = _in_new_process(measure, name, replace(plan, folder=plan.folder / name))
        if error := outcome.exception():
            failed.append(name)
            progress(f"FAILED: {error if isinstance(error, BusloadError) else error.__cause__ or error}")
            continue
        finished[name] = result = outcome.result()
        Results.merge(path, name, result)
        print(report.section(name, BENCHMARKS[name][0], result), flush=True)
    print(report.summary(finished))
    if failed:
        print(f"No figures for: {', '.join(failed)}. The logs are in {plan.folder}.", file=sys.stderr)
    return 1 if failed else 0


def _in_new_process(work: Callable[..., Any], *arguments: object) -> Future[Any]:
    """Engines change torch's threads and hold memory, and that must not reach the next benchmark."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(work, *arguments)


def _report(path: Path, images: Path) -> int:
    from benchmarks.charts import draw, publish

    kept = Results.read(path).benchmarks
    results = {name: kept[name] for name in BENCHMARKS if name in kept}
    if not results:
        print(f"{path} holds no results; run `make bench` first", file=sys.stderr)
        return 1
    print(report.summary(results))
    for name, result in results.items():
        charts = draw(name, result, images)
        if not (result.quick or result.flags):
            publish(charts.values(), PAGE)
        print(report.section(name, BENCHMARKS[name][0], result, charts))
    return 0


def labelled_url(argument: str) -> tuple[str, str]:
    """A peer's label and its base URL, which is also its label if it is given none."""
    if not (found := re.fullmatch(r"(?:([^=/]+)=)?(https?://.*?)/*", argument)):
        raise argparse.ArgumentTypeError("the URL must begin with http:// or https://")
    if found[1] and found[1].startswith(("busload", "Infinity")):
        raise argparse.ArgumentTypeError(f"{found[1]} could be taken for one of the benchmarks' own sides")
    return found[1] or found[2], found[2]


def device_name(argument: str) -> str:
    """With its number, so that every side takes the same GPU."""
    if not re.fullmatch(r"cpu|cuda(:\d+)?", argument):
        raise argparse.ArgumentTypeError("use cpu, cuda or cuda:N")
    return "cuda:0" if argument == "cuda" else argument


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Run the named benchmarks, or all. `report` prints the kept results and draws them.\n"
        "A wrong answer or a crash gives exit status 1. A missed target is only printed.\n"
        f"The shapes have seeded weights: {', '.join(SHAPES)}.",
        epilog="\n".join(f"  {name:17}{summary}" for name, (summary, _) in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME")
    add("--quick", action="store_true", help="tiny sizes: shows that a benchmark works, not how fast")
    add("--device", type=device_name, help="cpu, cuda or cuda:N, for busload and its peers (default: cpu)")
    for kind, model in SMALL_MODELS.items():
        add(f"--{kind}", metavar="MODEL", help=f"a hub id, a folder or a shape (default: {model})")
    add("--rounds", type=int, help="how many times each side runs (default: 3; 16 streams take two in three)")
    add(
        "--peer-url",
        action="append",
        default=[],
        type=labelled_url,
        metavar="[LABEL=]URL",
        help="add the OpenAI-compatible server "
        "at this base URL, such as http://127.0.0.1:8080/v1, to embed-http, generate-http, generate-long "
        "and labelling; there are targets for labels that begin with llama.cpp-q8_0, llama.cpp-f16 and vllm",
    )
    add("--peer-model", metavar="NAME", help="that server's name for the model (default: its hub id)")
    add(
        "--dtype",
        action="append",
        choices=DTYPES,
        help="busload's sides in embed-http, generate-http, generate-long and adapters (default: all)",
    )
    add("--model", action="append", default=[], help="one of stock's models, such as gpt2 (default: all)")
    add("--results", type=Path, metavar="FILE", help="the results (default: build/benchmarks/results*.json)")
    add(
        "--images",
        type=Path,
        default=BUILD / "images",
        metavar="DIR",
        help="where `report` draws (default: build/benchmarks/images); "
        "the charts that docs/performance.md shows are also copied to docs/images",
    )
    arguments = parser.parse_args()
    if arguments.names != ["report"] and (unknown := set(arguments.names) - set(BENCHMARKS)):
        parser.error(f"no benchmark is named {min(unknown)}; choose from {', '.join(BENCHMARKS)}")
    if arguments.device not in (None, "cpu") and (unfit := set(arguments.names) & set(CPU_ONLY)):
        parser.error(f"{min(unfit)} runs only on a CPU")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if len(dict(arguments.peer_url)) < len(set(arguments.peer_url)):
        parser.error("two peers have the same label")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
