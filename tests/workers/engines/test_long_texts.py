"""A long text costs what the model can use of it, and gives just the tokens that the whole would."""

import copy
import functools
import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from busload.kinds.embed import EmbedBody
from busload.kinds.generate import GenerateBody
from busload.workers.engines.encoder import clipping, preprocessing, tokens
from busload.workers.engines.encoder.clipping import Clipper
from busload.workers.engines.encoder.prompts import NO_PROMPT
from busload.workers.engines.generation import prompts
from busload.workers.engines.generation.chat.format import ChatFormat
from tests.support import encoders

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSHRUNK = (Phase.explicit, Phase.generate)  # shrinking these texts takes many minutes
LIMIT = 24
PROSE = "A bus leaves when it's full, or when its time is up. "
UNITS = [
    *(PROSE, "1,", "7", "a", "ab", "Z", "!", "-", "'s", "a ", "supercalifragilistic", "東京", "🚌", "ﬃ", "²"),
    *(" ", "\n", " \n", "\xa0", "\0", "\u200d", "\u0301", "\u0323", "e\u0301", "\u1100\u1161", "\u11a8"),
    *("[SEP]", "</s>", "<|im_end|>", "<mask>", "x" * 99 + " ", "x" * 101 + " ", "a" + " " * 70),
]
runs = st.builds(str.__mul__, st.sampled_from(UNITS), st.sampled_from([1, 2, 7, 31, 100, 301, 1000]))
noise = st.builds(
    lambda units, seed, count: "".join(random.Random(seed).choices(units, k=count)),
    st.lists(st.sampled_from(UNITS), min_size=2, max_size=5),
    st.integers(0, 99),
    st.sampled_from([20, 200, 900]),
)
texts = st.lists((runs | noise).map(lambda text: text[:2500]), min_size=1, max_size=4).map("".join)


def _llama_3(rust):
    """Words are found by a pattern that groups digits in threes, and some added tokens are runs or strip."""
    pattern = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    rust.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    rust.normalizer = normalizers.NFC()
    rust.add_tokens(["---", "\n\n"])
    rust.add_special_tokens([AddedToken("<mask>", lstrip=True, rstrip=True)])


def _one_word(rust):
    """As in Llama 2 and Gemma, the whole text is one word."""
    rust.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)


FAMILIES = {
    "WordPiece": (encoders.MINILM, None),
    "BPE": (SMOL, None),
    "BPE with a pattern": ("distilbert/distilgpt2", _llama_3),
    "BPE without words": ("distilbert/distilgpt2", _one_word),
    "Unigram": ("google/flan-t5-small", None),
}


@functools.cache
def tokenizer_of(family):
    name, change = FAMILIES[family]
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not change:
        return tokenizer
    change(rust := Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()))
    return PreTrainedTokenizerFast(tokenizer_object=rust)


@functools.cache
def clipper_of(family, side):
    (tokenizer := copy.copy(tokenizer_of(family))).truncation_side = side
    return tokenizer, Clipper(tokenizer, LIMIT)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("examples", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_a_clipped_text_or_pair_truncates_to_the_tokens_of_the_whole(monkeypatch, family, side, examples):
    monkeypatch.setattr(clipping, "_PIECE_CHARS", 500)
    monkeypatch.setattr(clipping, "_OVERLAP_CHARS", 250)
    tokenizer, clipper = clipper_of(family, side)

    def truncated(source, prompt):
        """The library takes minutes to truncate two long texts; test_tokens.py holds this way to it."""
        whole = tokenizer(
            [prompt + source[0], *source[1:]], add_special_tokens=False, verbose=False
        ).input_ids
        lengths = [len(ids) for ids in whole]
        shares = (tokens._share_room(lengths, room) if source[1:] else [room] for room in (LIMIT, LIMIT - 1))
        kept = (zip(whole, share, strict=True) for share in shares)
        cut = [ids[::-1][:size] if side == "left" else ids[:size] for each in kept for ids, size in each]
        return cut, sum(map(len, whole)) > LIMIT

    @settings(max_examples=examples, phases=UNSHRUNK)
    @given(st.tuples(texts) | st.tuples(texts, texts), st.sampled_from(["", "query: ", "1"]))
    @example((" " * 3000,), "")
    @example(("a" * 3001,), "")
    @example(("7" * 3001,), "")
    @example(("a" + "\u0301" * 3000 + "\u0323 and more",), "")
    @example(("a" * 3000 + " " + PROSE * 9,), "")
    @example(("a b c" + " " * 3000 + "<mask>",), "")
    @example(("1," * 2000, "1," * 2000), "")
    @example(("1," * 2001, "1," * 2000), "")
    @example(("1," * 200, PROSE * 200), "")
    @example((PROSE * 200, "1," * 200), "query: ")
    def check(source, prompt):
        (clipped,) = clipper.clip([source], prompt)
        assert truncated(clipped, prompt) == truncated(source, prompt)
        assert clipper._count(source[0]) == clipper._length(source[0])

    check()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_little_of_a_million_characters_is_read(monkeypatch, family, side):
    _, clipper = clipper_of(family, side)
    monkeypatch.setattr(clipper, "_reach_from_whole", None)
    # Unigram has no seams inside a word that is cut at its start, and T5 knows no Japanese.
    units = (
        {"right": [PROSE, "a1,b2;"], "left": [PROSE]}[side]
        if family == "Unigram"
        else [PROSE, "1,", "東京は、"]
    )
    for unit in units:
        text = unit * (1_000_000 // len(unit))
        for source in clipper.clip([(text,), ("a query", text), (text, "a document")], ""):
            assert sum(map(len, source)) < 5000


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_is_refused_early_only_if_it_is_too_long(monkeypatch, family):
    monkeypatch.setattr(prompts, "_PIECE_CHARS", 700)
    tokenizer = tokenizer_of(family)

    @settings(max_examples=40, phases=UNSHRUNK)
    @given(texts)
    def check(text):
        whole = tokenizer.encode(text, verbose=False)
        assert prompts.tokens_within(len(whole), text, tokenizer) == whole

    check()


@pytest.mark.parametrize("unit", ["1,", "a", "\u0301", " \n\t"])
@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_or_chat_that_cannot_fit_is_refused_after_one_piece(monkeypatch, unit, chat):
    tokenizer, read = copy.copy(tokenizer_of("BPE")), []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: read.append(len(text)) or encode(text, **how)
    )
    text = unit * (1_000_000 // len(unit))
    fields = {"messages": [{"role": "user", "content": text}] * 15} if chat else {"prompt": text}
    checkpoint = SimpleNamespace(tokenizer=tokenizer, chat=ChatFormat(tokenizer, None, ()), context=2048)
    (error,) = prompts.prepare(GenerateBody.parse(fields), checkpoint)
    assert error.code == "prompt_too_long"
    assert "has more than 2048 tokens" in error.message
    assert read == [2**15]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("direct", [True, False], ids=["direct", "stock"])
def test_an_engine_keeps_the_end_that_sentence_transformers_keeps(tmp_path, monkeypatch, side, direct):
    folder = encoders.save_tiny_embedder(tmp_path)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"truncation_side": side}))
    if not direct:
        monkeypatch.setattr(tokens.DirectTokenizer, "_encode", None)
    engine = encoders.load(folder)
    assert engine.info.description.startswith("packed" if direct else "padded")

    halves = ["a b " * count + "c d e " * count for count in (30, 5000)]
    inputs = [*halves, "a b", "a c" + " " * 40_000 + "h", "g " + "x" * 40_000 + " b"]
    expected = encoders.stock_model(folder).encode(inputs)
    np.testing.assert_allclose(encoders.vectors(engine, inputs), expected, atol=1e-4)
    assert [item.truncated for item in engine.prepare(EmbedBody(input=inputs))] == [True] * 2 + [False] * 3
    assert len(engine.prepare(EmbedBody(input=halves))[1].payload.text.source[0]) < 1000
    short, long = engine.prepare(EmbedBody(input=halves, truncate=False))
    assert "has 152 tokens and the model takes 40" in short.message
    assert "has more than 40 tokens" in long.message


@pytest.mark.parametrize("part", [tokens.DirectTokenizer, Clipper])
def test_the_probes_at_load_catch_a_part_that_keeps_the_wrong_end(tmp_path, monkeypatch, caplog, part):
    monkeypatch.setattr(part, "_keeps_end", property(lambda _: True, lambda *_: None), raising=False)
    caplog.set_level("INFO", preprocessing.log.name)
    folder = encoders.save_tiny_embedder(tmp_path)
    engine = encoders.load(folder)
    assert f"runs without {'clipping' if part is Clipper else 'direct'}" in caplog.text
    text = "a b " * 500 + "c d " * 500
    np.testing.assert_allclose(
        encoders.vectors(engine, [text]), encoders.stock_model(folder).encode([text]), atol=1e-4
    )


def test_the_stock_tokenizer_makes_nobody_wait_for_a_bulky_text(tmp_path):
    stock = tokens.StockTokenizer(encoders.stock_model(encoders.save_tiny_embedder(tmp_path)))
    stock.set_bulky_apart()
    bulky = stock.tokenize([("a" * 40_000,)], NO_PROMPT)
    with stock._bulky._lock:  # as while another is being read
        for batch in (stock.tokenize([("a",)], NO_PROMPT), bulky):
            assert stock.pad(batch)["input_ids"].tolist() == [list(batch[0].ids)]
