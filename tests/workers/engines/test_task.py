"""The engine around a batched task: its setup, its teardown and its cost."""

import contextlib
import sys
import weakref
from functools import partial

import numpy as np
import pytest

import busload
from busload.errors import ModelLoadError
from busload.kinds.task import TaskBody, pack_input
from busload.workers.engines.protocol import EngineOptions
from busload.workers.engines.task import TaskEngine

MIB = 2**20


@pytest.fixture
def load(monkeypatch):
    def load(function, flags=None, **options):
        monkeypatch.setitem(globals(), "task", busload.batched(name="mine", **options)(function))
        return TaskEngine(EngineOptions(f"{__name__}:task", **flags or {}))

    monkeypatch.setattr(sys, "path", [*sys.path])
    return load


def repeat_model(model, inputs):
    return [model for _ in inputs]


def items_of(engine, value):
    return engine.prepare(TaskBody(input=pack_input(value)))


def output_of(engine):
    return engine.run(items_of(engine, 1)).values[0]


def returning(steps):
    return "model"


async def awaiting(steps):
    return "model"


def yielding(steps):
    yield "model"
    steps.append("torn down")


async def yielding_async(steps):
    yield "model"
    steps.append("torn down")


def with_steps(setup, steps, decorate=None):
    return decorate(partial(setup, steps)) if decorate else partial(setup, steps)


YIELDING = [
    (yielding, None),
    (yielding_async, None),
    (yielding, contextlib.contextmanager),
    (yielding_async, contextlib.asynccontextmanager),
]


@pytest.mark.parametrize(("setup", "decorate"), [(returning, None), (awaiting, None), *YIELDING])
def test_what_the_setup_gives_is_the_first_argument(load, setup, decorate):
    with contextlib.closing(load(repeat_model, setup=with_steps(setup, [], decorate))) as engine:
        assert output_of(engine) == "model"


@pytest.mark.parametrize(("setup", "decorate"), YIELDING)
def test_what_follows_a_yield_runs_at_the_close(load, setup, decorate):
    engine = load(repeat_model, setup=with_steps(setup, steps := [], decorate))
    output_of(engine)
    steps.append("closing")
    engine.close()
    assert steps == ["closing", "torn down"]


def test_a_model_that_is_a_context_manager_is_not_entered(load):
    model = contextlib.nullcontext("something else")
    assert output_of(load(repeat_model, setup=lambda: model)) is model


def test_a_teardown_that_raises_is_only_logged(load, caplog):
    def setup():
        yield "model"
        raise OSError

    load(repeat_model, setup=setup).close()
    assert "the teardown of mine raised OSError" in caplog.text


class Model:
    def __init__(self):
        self.weights, self.itself = np.ones(200 * MIB, np.uint8), self


def test_the_engine_reports_what_its_setup_took(load):
    with contextlib.closing(load(repeat_model, setup=Model)) as engine:
        assert engine.info.memory_bytes == pytest.approx(200 * MIB, rel=0.25)


def test_a_close_frees_a_model_that_refers_to_itself(load):
    engine = load(repeat_model, setup=Model)
    model = weakref.ref(output_of(engine))
    engine.close()
    assert model() is None


@pytest.mark.parametrize("error", [FileNotFoundError("model.pt"), SystemExit("model.pt")])
def test_a_failing_setup_says_what_it_raised_and_where(load, error):
    def setup():
        raise error

    words = rf"cannot load mine: its setup raised {type(error).__name__} at test_task.py:\d+: model.pt"
    with pytest.raises(ModelLoadError, match=words):
        load(repeat_model, setup=setup)


@pytest.mark.parametrize(("function", "setup"), [(repeat_model, None), (lambda inputs: inputs, dict)])
def test_a_function_with_the_wrong_parameters_does_not_load(load, function, setup):
    with pytest.raises(ModelLoadError, match=r"must take .*a list of inputs"):
        load(function, setup=setup)


def test_a_function_with_a_setup_is_called_directly_as_it_was_written():
    assert busload.batched(setup=Model)(repeat_model)("stand-in", inputs=[1]) == ["stand-in"]


@pytest.mark.parametrize(("cost", "tokens"), [(7, 7), (np.int64(7), 7), (np.float32(6.5), 7), (0, 1)])
def test_a_cost_is_rounded_up_to_at_least_one_token(load, cost, tokens):
    [item] = items_of(load(list, cost=lambda _: cost), 1)
    assert (type(item.tokens), item.tokens) == (int, tokens)


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), 10**10, None, "7", True, [7]])
def test_a_cost_that_is_nonsense_fails_its_request(load, cost):
    with pytest.raises(busload.InvalidRequest, match=r"cost function returned \S+, not a number from 0"):
        items_of(load(list, cost=lambda _: cost), 1)


@pytest.mark.parametrize(("flag", "limit"), [(None, 100), (50, 50)])
def test_the_flag_overrides_the_tasks_token_limit(load, flag, limit):
    engine = load(list, {"max_batch_tokens": flag}, cost=len, max_batch_tokens=100)
    assert engine.info.max_batch_tokens == limit


def test_a_second_attempt_gets_its_arrays_as_they_were_sent(load):
    engine = load(lambda arrays: [np.multiply(array, 2, out=array) for array in arrays])
    items = items_of(engine, np.array([3]))
    assert [engine.run(items).values[0].tolist() for _ in range(3)] == [[6], [6], [6]]


@pytest.mark.parametrize("option", [{"setup": "load"}, {"cost": 3}, {"max_batch_tokens": 0}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(busload.ConfigurationError, match=f"{next(iter(option))} must be"):
        busload.batched(**option)
