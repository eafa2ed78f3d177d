import json
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from busload.batching.window.pace import Limits
from busload.cli.tune import tune
from busload.errors import BusloadError
from busload.workers.engines.protocol import BatchOutput, EngineInfo, Item
from busload.workers.tuning.chart import Chart
from busload.workers.tuning.samples import read_texts
from busload.workers.tuning.sweep import Point, Sweep, recommend

EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUICK = ["--seconds", "0.1", "--threads", "1", "--max-batch-size", "2"]
SVG = "{http://www.w3.org/2000/svg}"


class KnownCost:
    """An engine that moves its own clock by a formula."""

    info = EngineInfo("known", max_batch_size=64, max_batch_tokens=4096)

    def __init__(self, cost):
        self.cost, self.now = cost, 0.0

    def run(self, items):
        self.now += self.cost(len(items))
        return BatchOutput([0.0] * len(items))


def sweep(cost, seconds=60):
    engine = KnownCost(cost)
    return list(Sweep(engine, [Item(None, 10)], lambda: engine.now).points(seconds)), engine.now


def run(*arguments, **environment):
    app = typer.Typer()
    app.command()(tune)
    return CliRunner().invoke(app, [*map(str, arguments)], env=environment, auto_envvar_prefix="BUSLOAD")


@pytest.fixture
def texts(tmp_path):
    path = tmp_path / "texts.txt"
    path.write_text("\ufeffa kettle\r\n\r\n  \r\na long spoon\r\n", encoding="utf-8")
    return path


def test_the_sweep_measures_what_the_engine_really_costs_in_the_time_it_was_given():
    points, seconds = sweep(lambda size: 0.01 + 0.001 * size)
    assert {point.limits.size for point in points} == {4, 16, 64}, (
        "one at a time cannot serve even the least load"
    )
    for point in points:
        size = point.limits.size
        assert point.throughput < point.capacity == pytest.approx(size / (0.01 + 0.001 * size))
        assert 0.011 <= point.p50 <= point.p99
    assert 45 < seconds < 70


def test_a_wait_shows_in_the_latency_under_a_light_load():
    points, _ = sweep(lambda size: 0.01 * size)
    lightest = [point for point in points if point.limits.size == 64 and point.throughput < 25]
    assert [point.limits.wait for point in lightest] == [0, 0.01, 0.04]
    assert lightest[0].p50 == pytest.approx(0.01)
    assert lightest[2].p50 >= 0.05


@pytest.mark.parametrize(
    ("cost", "size"),
    [(lambda size: 0.02 + 0.0001 * size, 64), (lambda size: 0.004 + 0.00025 * size**2, 4)],
    ids=["dear batches", "dear padding"],
)
def test_the_recommended_size_is_the_one_that_suits_the_engine(cost, size):
    assert recommend(sweep(cost)[0], None).limits.size == size


def test_a_target_trades_throughput_for_latency():
    points, _ = sweep(lambda size: 0.01 + 0.001 * size)
    best = recommend(points, 0.05)
    assert best.p99 <= 0.05
    assert best.throughput < recommend(points, None).throughput
    assert all(point.p99 > 0.05 for point in points if point.throughput > best.throughput)
    assert recommend(points, 0.005) is None


def test_an_engine_that_runs_out_of_memory_gets_advice():
    def too_much(size):
        raise MemoryError

    with pytest.raises(BusloadError, match="lower --max-batch-tokens"):
        sweep(too_much)


def test_both_charts_put_more_throughput_further_right_and_more_latency_higher():
    calm, busy = (Point(Limits(4, 99, 0), 500, rate, p99, p99, 9) for rate, p99 in ((100, 0.01), (400, 0.2)))
    chart = Chart([busy, calm], best=calm, target=None)
    rows = [line.partition("|")[2] for line in chart.text().plain.splitlines() if "|" in line]
    (top, bottom) = [row.rstrip() for row in rows if row.strip()]
    assert (top[-1], bottom[-1], len(top) > len(bottom)) == ("a", "*", True)
    svg = ElementTree.fromstring(chart.svg("<models> & co"))
    first, second = (map(int, at.split(",")) for at in svg.find(f"{SVG}polyline").get("points").split())
    assert [a < b for a, b in zip(first, second, strict=True)] == [True, False]
    assert svg.find(f"{SVG}text").text == "<models> & co"


def test_sample_texts_are_the_lines_that_are_not_blank(texts):
    assert read_texts(texts) == ["a kettle", "a long spoon"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_samples_may_be_in_utf_16(tmp_path, encoding):
    (tmp_path / "texts").write_text("Zürich\r\ntea\r\n", encoding)
    assert read_texts(tmp_path / "texts") == ["Zürich", "tea"]


@pytest.mark.slow
def test_tuning_an_embedding_model_ends_in_a_worker_command(tmp_path):
    result = run("--embed", EMBED, *QUICK, "--chart", tmp_path / "chart.svg")
    assert result.exit_code == 0, result.exception
    command = shlex.split(result.stdout.splitlines()[-1])
    assert command[:6] == ["busload", "worker", "--embed", EMBED, "--threads", "1"]
    assert command[6::2] == ["--max-batch-size", "--max-batch-tokens", "--max-wait-ms"]
    assert "*: recommended" in result.stdout
    assert ElementTree.parse(tmp_path / "chart.svg").find(f"{SVG}polyline") is not None


@pytest.mark.slow
def test_the_recommended_command_keeps_the_prompts():
    result = run("--embed", EMBED, *QUICK, "--prompt", "query=query: ")
    assert shlex.split(result.stdout.splitlines()[-1])[-2:] == ["--prompt", "query=query: "]


@pytest.mark.slow
def test_a_target_out_of_reach_is_an_error_but_the_measurements_are_kept(texts):
    result = run(*QUICK, "--json", "--input", texts, BUSLOAD_RERANK=RERANK, BUSLOAD_TARGET_P99_MS="0.001")
    assert "no setting held" in result.exception.message
    report = json.loads(result.stdout)
    assert (report["model"], report["recommended"]) == (RERANK, None)
    assert all(0 < point["p50_ms"] <= point["p99_ms"] for point in report["points"])
    assert {point["max_batch_size"] for point in report["points"]} in ({1}, {2}, {1, 2})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--rerank other", "one model"),
        ("--prompt query", "NAME=TEXT"),
        ("--seconds nan", "--seconds must"),
        ("--target-p99-ms 0", "--target-p99-ms must"),
        ("--chart chart.png", "--chart must"),
        ("--chart missing/chart.svg", "--chart must"),
        ("--input missing", "cannot read"),
        ("--input blank", "is empty"),
        ("--input binary", "not UTF-8"),
    ],
)
def test_bad_arguments_are_refused_before_a_model_is_loaded(tmp_path, monkeypatch, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank").write_text("\n \n")
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    assert complaint in run("--embed", tmp_path, *arguments.split()).exception.message


def test_registering_the_command_imports_nothing_heavy():
    check = "import sys, busload.cli.tune; sys.exit(bool({'torch', 'busload.workers'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
