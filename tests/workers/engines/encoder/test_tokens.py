"""The direct tokenizer against the model's own preprocessing."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder

from busload.workers.engines.encoder.prompts import NO_PROMPT, Prompt
from busload.workers.engines.encoder.tokens import DirectTokenizer, StockTokenizer

words = st.integers(0, 20).map(lambda count: " ".join("abcdefghijklmnopqrst"[:count]))
texts = (words | st.text(max_size=30) | st.sampled_from(["[SEP] a", " ", "\0"])).filter(bool)


@pytest.fixture(scope="module", params=[16, 17])
def model(request):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    return CrossEncoder(name, device="cpu", max_length=request.param, prompts={"query": "find: "})


def test_direct_tokens_and_padding_equal_the_models_own(model):
    direct, stock = DirectTokenizer(model, [NO_PROMPT, Prompt("find: ")]), StockTokenizer(model)

    @settings(max_examples=120, deadline=None)
    @given(st.lists(st.tuples(texts) | st.tuples(texts, texts), min_size=1, max_size=4), st.booleans())
    def check(sources, prompted):
        prompt = Prompt("find: ") if prompted else NO_PROMPT
        batch = direct.tokenize(sources, prompt)
        assert batch == stock.tokenize(sources, prompt)
        ours, theirs = direct.pad(batch), stock.pad(batch)
        for name in ("input_ids", "token_type_ids", "attention_mask"):
            assert torch.equal(ours[name], theirs[name])

    check()
