"""An answer ends where its turn does, whatever the model's configs say."""

import pytest
import transformers

from tests.support.chats import QUESTION
from tests.support.generation import END, GROUPED, Driver, save_tiny_model

MARK = END + 1


def forced_to_write(folder, token, turn, **config):
    """The answer of a model that writes only `token`. Its template writes each turn as `turn`."""
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    model = save_tiny_model(folder, "llama", template, **GROUPED, vocab_size=MARK + 1, **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<|mark|>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    answer = Driver(model).answer(messages=QUESTION, logit_bias={str(token): 100}, max_tokens=3)
    return len(answer.tokens), answer.last.finish_reason


def test_the_tokenizers_end_token_ends_a_chat(tmp_path):
    assert forced_to_write(tmp_path, END, "{{ m.content }};", eos_token_id=0) == (1, "stop")


@pytest.mark.parametrize("turn", ["{{ m.content }} <|mark|>", "<|mark|>{{ m.content }}"])
def test_so_does_the_token_that_the_template_puts_after_an_answer(tmp_path, turn):
    assert forced_to_write(tmp_path, MARK, turn) == (1, "stop")


@pytest.mark.parametrize(
    "turn",
    [
        "{{ m.content }}<|mark|><|endoftext|>",
        "{% if m.reasoning_content %}{{ m.reasoning_content }}<|mark|>{% endif %}{{ m.content }}<|mark|>",
    ],
)
def test_a_token_that_closes_only_a_part_of_a_turn_does_not(tmp_path, turn):
    assert forced_to_write(tmp_path, MARK, turn) == (3, "length")
