"""Which models a worker's flags and variables name, and which settings each of them gets."""

import pytest

from busload.errors import ConfigurationError
from busload.settings import WorkerSettings

BACKEND = "http://127.0.0.1:1"


def served(**flags):
    return WorkerSettings.read(**flags).served()


def test_kinds_can_be_repeated_and_mixed():
    models = served(embed=["b", "a"], generate="c", task=["app:f"])
    assert [(model.kind.name, model.source) for model in models] == [
        ("embed", "b"),
        ("embed", "a"),
        ("generate", "c"),
        ("task", "app:f"),
    ]


def test_a_model_that_is_named_twice_is_served_once():
    assert served(embed=["a", "a"]) == served(embed="a")


@pytest.mark.parametrize("source", ["my models/a,b", '["a", "b"]', "7"])
def test_a_variable_names_one_model(monkeypatch, source):
    monkeypatch.setenv("BUSLOAD_EMBED", source)
    assert [model.source for model in served()] == [source]


def test_a_flag_takes_the_place_of_its_variable(monkeypatch):
    monkeypatch.setenv("BUSLOAD_EMBED", "a")
    assert [model.source for model in served(embed=["b"])] == ["b"]


def test_a_flag_is_the_default_of_every_model():
    assert [model.max_batch_size for model in served(embed="a", rerank="b", max_batch_size="3")] == [3, 3]


@pytest.mark.parametrize(
    ("flag", "value", "kinds"),
    [
        ("adapter", ["a=x"], ["generate"]),
        ("prompt", ["a=x"], ["embed"]),
        ("target_p99_ms", 50, ["embed", "task"]),
        ("backend_url", BACKEND, ["embed", "generate"]),
    ],
)
def test_a_flag_reaches_only_the_kinds_that_it_fits(flag, value, kinds):
    models = served(embed="e", generate="g", task="app:f", **{flag: value})
    assert [model.kind.name for model in models if getattr(model, flag)] == kinds


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"embed": "a", "adapter": ["a=x"]}, "--adapter goes with --generate"),
        ({"generate": "a", "prompt": ["a=x"]}, "--prompt goes with --embed"),
        ({"generate": "a", "target_p99_ms": 50}, "--target-p99-ms goes with --embed"),
        ({"task": "app:f", "backend_url": BACKEND}, "--backend-url goes with --embed"),
        ({"embed": "a", "task": "app:f", "name": "n"}, "--name goes with one model"),
        ({"embed": "a", "rerank": "b", "revision": "main"}, "--revision goes with one model"),
        ({"generate": ["a", "b"], "adapter": ["c=x"]}, "--adapter goes with one --generate"),
        (
            {"embed": "a", "callback_queue": "busload.embed.a"},
            "--callback-queue: it takes a queue that your own",
        ),
    ],
)
def test_a_flag_that_fits_no_model_or_could_mean_several_is_refused(flags, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        served(**flags)


def test_a_revision_cannot_mean_a_task():
    assert served(embed="a", task="app:f", revision="v2")[0].revision == "v2"
