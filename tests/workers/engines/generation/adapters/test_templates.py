"""An adapter is asked in the words that it was trained on."""

import shutil

import pytest
import transformers

import busload
from tests.support.adapters import save_adapter
from tests.support.chats import QUESTION
from tests.support.generation import END, GROUPED, Driver, save_tiny_model


def template(word):
    return word + "{% for m in messages %}:{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {**GROUPED, "vocab_size": END + 2}
    return save_tiny_model(tmp_path_factory.mktemp("base"), "llama", template("base"), **sizes)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    """The same weights, with different files beside them."""
    root = tmp_path_factory.mktemp("adapters")
    bare = save_adapter(root / "bare", base)
    tokenizers = {
        "copy": {},
        "whole": {"chat_template": template("whole")},
        "ending": {"chat_template": None, "eos_token": "<|over|>"},
    }
    for name, changes in tokenizers.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(base, **changes)
        tokenizer.save_pretrained(shutil.copytree(bare, root / name))
    (shutil.copytree(bare, root / "file") / "chat_template.jinja").write_text(template("file"))
    return {folder.name: str(folder) for folder in root.iterdir()}


@pytest.fixture(scope="module")
def driver(base, adapters):
    return Driver(base, adapters=adapters)


def prompt_of(driver, base, adapter=""):
    tokens = driver.answer(messages=QUESTION, adapter=adapter).prompt_tokens
    return transformers.AutoTokenizer.from_pretrained(base).decode(tokens)


@pytest.mark.parametrize(
    ("adapter", "word"),
    [("", "base"), ("bare", "base"), ("ending", "base"), ("whole", "whole"), ("file", "file")],
)
def test_each_has_its_own_template_or_else_the_bases(driver, base, adapter, word):
    assert prompt_of(driver, base, adapter) == f"{word}:Hi"


def test_so_it_is_when_one_is_served_alone(base, adapters):
    assert prompt_of(Driver(adapters["file"]), base) == "file:Hi"


def test_only_a_difference_from_the_base_changes_a_fingerprint(driver):
    fingerprints = driver.engine.info.adapters
    assert fingerprints["copy"] == fingerprints["bare"]
    assert len({fingerprints[name] for name in ("bare", "whole", "file", "ending")}) == 4


@pytest.mark.parametrize("constraint", [None, {"regex": "a*"}])
def test_an_adapters_end_token_ends_only_its_own_answers(driver, constraint):
    body = {
        "messages": QUESTION,
        "logit_bias": {str(END + 1): 100, "64": 50},
        "structured_outputs": constraint,
    }
    own, other = (driver.add(adapter=name, **body) for name in ("ending", "bare"))
    driver.finish()
    assert (own.tokens, own.last.finish_reason, other.last.finish_reason) == ([END + 1], "stop", "length")


@pytest.mark.slow
def test_a_worker_gives_each_queues_chats_their_template(stack, base, adapters):
    stack.worker(generate=base, name="base", adapter=f"whole={adapters['whole']}")
    with busload.Client(stack.url) as client:
        for name in ("base", "whole"):
            how = {"model": name, "temperature": 0, "max_tokens": 8}
            chat, text = client.generate(messages=QUESTION, **how), client.generate(f"{name}:Hi", **how)
            assert chat.result(60).text == text.result(60).text
