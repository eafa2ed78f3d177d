import argparse
import asyncio
import time
from contextlib import asynccontextmanager
from statistics import mean

import numpy as np
import pytest

from benchmarks import report, texts
from benchmarks.__main__ import labelled_url
from benchmarks.callers import Queue
from benchmarks.charts import draw, publish
from benchmarks.checks import WrongAnswer, check_cheap, lowest_cosine
from benchmarks.figures import Result, Results, Table
from benchmarks.load import closed_loop, open_loop
from benchmarks.ours import FULL_SIZE_VECTORS
from benchmarks.plan import Plan
from benchmarks.prompts import Prompts, repeated_share


def connected(send):
    @asynccontextmanager
    async def connect():
        yield send

    return connect


def result_of(ours, theirs):
    table = Table.of("Speed", "items/s", {"busload": ours, "peer": theirs})
    table.compare("busload", "peer", 2)
    return Result(date="2026-01-01", seconds=1, quick=False, hardware="2 cores", versions={}, tables=[table])


@pytest.mark.parametrize(
    ("stream", "shortest", "longest", "usual"), [(texts.passages, 10, 256, 51), (texts.queries, 5, 20, 12.5)]
)
def test_texts_never_repeat_and_keep_their_lengths(stream, shortest, longest, usual):
    many = texts.take(stream(), 20_000)
    lengths = [texts.count_tokens(text) for text in many[-1024:]]
    assert len({text.lower() for text in many}) == len(many)
    assert shortest <= min(lengths) and max(lengths) <= longest
    assert mean(lengths) == pytest.approx(usual, rel=0.15)
    assert texts.take(stream(), 50) == many[:50]


def test_prompts_share_no_prefix_and_have_the_stated_lengths():
    prompts = Prompts().take(320)
    assert len({prompt.tokens[0] for prompt in prompts}) == len(prompts)
    assert all(20 <= len(prompt.tokens) <= 200 and 8 <= prompt.answer_tokens <= 128 for prompt in prompts)
    assert mean(prompt.answer_tokens for prompt in prompts) == pytest.approx(43, abs=3)


def test_a_peer_that_outlives_a_run_gets_new_texts_in_the_next():
    def run():
        prompts = [prompt.text for prompt in Prompts(texts.LICENCES, seed=None).take(4)]
        return prompts, texts.take(texts.unseen(texts.passages(texts.LICENCES)), 4)

    assert all(first != second for first, second in zip(run(), run(), strict=True))


def test_copying_and_looping_count_as_repeats():
    assert repeated_share([((1, 2, 3, 4, 5), (6, 7, 8, 9))]) == 0
    assert repeated_share([((1, 2, 3, 4, 5), (1, 2, 3, 4, 5))]) == 2 / 5
    assert repeated_share([((1,), (7,) * 8)]) == 4 / 8


def test_a_peer_is_named_by_its_label_or_else_its_url():
    url = "http://127.0.0.1:1/a=b/v1"
    assert labelled_url(f"{url}/") == (url, url)
    assert labelled_url(f"llama.cpp-f16={url}") == ("llama.cpp-f16", url)
    for wrong in ("127.0.0.1:1", f"busload={url}"):
        with pytest.raises(argparse.ArgumentTypeError):
            labelled_url(wrong)


def test_a_server_that_gives_another_texts_vector_fails_its_round(stack):
    stack.cheap(env=FULL_SIZE_VECTORS)
    answers = closed_loop(Queue(stack.url, "cheap").embed, iter(["kettle", "spoon"]), clients=2).answers
    check_cheap("honest", answers)
    with pytest.raises(WrongAnswer, match="muddled"):
        check_cheap("muddled", [(answers[0][0], answers[1][1])])


@pytest.mark.parametrize("wrong", [[[1, 0], [0.1, 1]], [[1, 0], [np.nan, 1]], [[1, 0]]])
def test_one_vector_that_is_off_or_missing_fails(wrong):
    right = np.eye(2, dtype=np.float32)
    assert lowest_cosine("side", 3 * right, right, 0.999) == pytest.approx(1)
    with pytest.raises(WrongAnswer):
        lowest_cosine("side", np.array(wrong, np.float32), right, 0.999)


def test_a_stall_counts_against_every_request_that_was_due_during_it():
    async def send(number):
        time.sleep(0.3 if number == 0 else 0)  # noqa: ASYNC251
        await asyncio.sleep(0)

    measured = open_loop(connected(send), iter(range(10_000)), 200, lambda at: at > 0.1)
    assert len(measured.latencies) > 10
    assert sorted(measured.latencies)[1] > 0.1


def test_the_sides_take_turns_in_both_orders(tmp_path):
    order = []
    Plan(tmp_path, rounds=3).alternate({side: lambda side=side: order.append(side) for side in "ab"})
    assert "".join(order) == "abbaab"


def test_a_target_is_judged_on_medians_and_a_miss_is_printed():
    assert "missed" not in report.summary({"x": result_of([1, 20, 21], [10, 10, 99])})
    assert "missed" in report.summary({"x": result_of([19, 19.9, 99], [10, 10, 10])})


def test_a_target_is_against_the_best_peer_with_its_label():
    table = Table.of("Speed", "items/s", {"busload": [12], "vllm-a": [3], "vllm-b": [4], "other": [6]})
    table.compare_with_peers([("busload", "vllm", 2)])
    assert [target.value for target in table.targets] == [3]


def test_a_target_whose_peer_did_not_run_is_called_untested():
    table = Table.of("Speed", "items/s", {"busload": [12]})
    table.compare_with_peers([("busload", "vllm", 2)])
    assert not table.targets and "untested" in table.notes[0]


def test_a_new_result_replaces_only_its_own_and_can_be_drawn(tmp_path):
    path = tmp_path / "results.json"
    for name, rate in [("first", 1), ("second", 2), ("first", 345)]:
        Results.merge(path, name, result_of([rate], [1]))
    kept = Results.read(path).benchmarks
    assert {name: result.tables[0]["busload"].median for name, result in kept.items()} == {
        "first": 345,
        "second": 2,
    }
    assert "345" in draw("first", kept["first"], tmp_path / "images")["Speed"].read_text()


def test_only_the_charts_that_a_page_shows_are_published(tmp_path):
    charts = [draw(name, result_of([1], [1]), tmp_path / "build")["Speed"] for name in ("shown", "unused")]
    (tmp_path / "images").mkdir()
    (tmp_path / "page.md").write_text("![Speed](images/shown-speed.svg)")
    publish(charts, tmp_path / "page.md")
    assert [path.name for path in (tmp_path / "images").iterdir()] == ["shown-speed.svg"]
