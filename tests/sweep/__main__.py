"""Try every text architecture that transformers lists, as each kind. Exits 1 if any is served wrongly."""

import argparse
import contextlib
import logging
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from tests.sweep.cases import SWEEPS, Verdict, judge

_PATIENCE_SECONDS = 600


def judge_apart(kind, model_type):
    """In a process of its own, so that no model's crash, hang or global setting touches the next."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def work(folder):
        with contextlib.redirect_stdout(None):  # some models print
            writer.send(judge(kind, model_type, Path(folder)))

    with tempfile.TemporaryDirectory() as folder:
        child = multiprocessing.get_context("fork").Process(target=work, args=[folder])
        child.start()
        child.join(_PATIENCE_SECONDS)
        child.kill()
        return reader.recv() if reader.poll() else Verdict("wrong", "it crashed or hung")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("model_types", nargs="*", help="such as llama; all of them if none is named")
    parser.add_argument("--kind", choices=SWEEPS, action="append", help="all of them if none is named")
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)

    counts = Counter()
    for kind in arguments.kind or SWEEPS:
        listed = SWEEPS[kind].model_types
        for model_type in sorted(listed & set(arguments.model_types or listed)):
            verdict = judge_apart(kind, model_type)
            counts[verdict.outcome] += 1
            print(kind, model_type, *verdict, sep="\t", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return bool(counts["wrong"]) or not counts


sys.exit(main())
