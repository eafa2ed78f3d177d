"""`busload tune`: find the batch size and the wait that suit a model on this machine."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from busload.cli.flags import with_flags
from busload.cli.model_flags import engine_options, model_flags, named_kinds
from busload.errors import BusloadError, ConfigurationError
from busload.kinds import MODEL_KINDS
from busload.settings import either_flag

# Generation batches continuously, and has no window to tune.
_TUNABLE = {name: kind for name, kind in MODEL_KINDS.items() if not kind.streams}


@with_flags(model_flags("Tune", _TUNABLE))
def tune(
    texts_file: Annotated[Path | None, Option("--input", help="Sample texts, one on each line.")] = None,
    target_p99_ms: Annotated[float | None, Option(help="The p99 latency to stay within.")] = None,
    seconds: Annotated[float, Option(help="Roughly how long to measure.")] = 75,
    max_batch_size: Annotated[int | None, Option(help="The most items to try.", min=1)] = None,
    max_batch_tokens: Annotated[int | None, Option(help="The most tokens to try.", min=1)] = None,
    chart: Annotated[Path | None, Option(help="Also draw the chart in this SVG file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the measurements as JSON.")] = False,
    **flags: Any,
) -> None:
    """Sweep batch size and wait for a model on this machine, and recommend worker flags."""
    from rich.console import Console

    from busload.workers.engines.protocol import BatchEngine
    from busload.workers.runtime.lifecycle.engine_loader import load_engine
    from busload.workers.tuning import samples, sweep
    from busload.workers.tuning.chart import Chart
    from busload.workers.tuning.report import Report

    named = named_kinds(flags)
    if len(named) != 1:
        raise ConfigurationError(f"name one model to tune, with {either_flag(_TUNABLE.values())}")
    [kind] = named
    for name, value in (("--seconds", seconds), ("--target-p99-ms", target_p99_ms)):
        if value is not None and not 0 < value < float("inf"):
            raise ConfigurationError(f"{name} must be a number above 0, not {value:g}")
    if chart and (chart.suffix.lower() != ".svg" or not chart.parent.is_dir()):
        raise ConfigurationError(f"--chart must name a .svg file in a folder that exists, not {chart}")
    texts = samples.read_texts(texts_file) if texts_file else samples.stock_texts()
    target = target_p99_ms / 1000 if target_p99_ms else None
    options = engine_options(kind, flags)
    options = replace(options, max_batch_size=max_batch_size, max_batch_tokens=max_batch_tokens)
    engine = load_engine(kind, options)
    assert isinstance(engine, BatchEngine)
    with closing(engine), Console(stderr=True).status(f"Measuring for about {seconds:g} s"):
        points = list(sweep.Sweep(engine, samples.prepare(engine, kind, texts)).points(seconds))
    report = Report(kind.name, options, engine.info, points, sweep.recommend(points, target), target)
    if as_json:
        typer.echo(report.as_json())
    else:
        report.show(Console())
    if chart:
        try:
            chart.write_text(Chart(points, report.best, target).svg(report.title), encoding="utf-8")
        except OSError as error:
            raise ConfigurationError(f"cannot write {chart}: {error.strerror}") from None
    if report.best is None:
        raise BusloadError(
            f"no setting held a p99 of {target_p99_ms:g} ms; the lowest was "
            f"{min(point.p99 for point in points) * 1000:.1f} ms. Raise the target, or use a faster model"
        )
