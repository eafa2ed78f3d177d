"""Texts, tiny random models and short cuts for the tests of the embedding and rerank engines."""

import functools
import itertools
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from busload.kinds.embed import EmbedBody
from busload.workers.engines.encoder import embed
from busload.workers.engines.encoder.rungs import EncoderRungs
from busload.workers.engines.protocol import EngineOptions

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
E5 = "intfloat/e5-small-v2"
OUR_LAYERS, STOCK_LAYERS = "packed, our layers", "packed, stock layers"
OUR_LINEARS, PADDED, UNPADDED = "padded, our linear layers", "padded", "equal lengths only"
TINY_LIMIT = 40
TINY_TEXTS = ["a b c", "d", "e f g h a b c d e f g h a b c d e", "c b a", "a <pad> b c", "b " * 60]


def passages(count):
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    prose = [text for text in dict.fromkeys(paragraphs) if 60 < len(text) < 300 and text[0].isupper()]
    return prose[:count]


def load(model, *, engine=embed, path="", **options):
    """An engine, by default in float32 on one core. With `path`, its ladder begins there."""
    # It cuts long texts, as the stock library does.
    defaults = {"device": "cpu", "dtype": "float32", "threads": 1, "truncate": True}
    rungs = EncoderRungs.__iter__

    def from_path(self):
        return itertools.dropwhile(lambda rung: rung.name != f"{path}, {rung.dtype}", rungs(self))

    with mock.patch.object(EncoderRungs, "__iter__", from_path if path else rungs):
        loaded = engine.load(EngineOptions(str(model), **{**defaults, **options}))
    assert not path or loaded.info.ladder.rung == f"{path}, {loaded.info.dtype}"
    return loaded


shared = functools.cache(load)


def vectors(engine, texts, **fields):
    return np.stack(engine.run(engine.prepare(EmbedBody(input=texts, **fields))).values)


def stock_model(model):
    return SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": torch.float32})


def cosines(left, right):
    left, right = np.float64(left), np.float64(right)
    return (left * right).sum(axis=1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)


def save_tiny_transformer(folder, model_type, *, auto=AutoModel, seed=0, **settings):
    words = ["<s>", "<pad>", "</s>", "<unk>", *"abcdefgh"]
    rust = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    rust.pre_tokenizer = pre_tokenizers.Whitespace()
    rust.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    specials = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=rust, model_max_length=TINY_LIMIT, **specials)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(words), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    # Large weights, so that a wrong position or neighbour shows in the answer.
    config = AutoConfig.for_model(model_type, **{**sizes, **ids, "initializer_range": 0.2, **settings})
    torch.manual_seed(seed)
    auto.from_config(config).save_pretrained(folder)
    return folder


def save_tiny_embedder(folder, model_type="bert", *, pooling=None, after=(), prompts=None, **settings):
    transformer = Transformer(str(save_tiny_transformer(folder / "bare", model_type, **settings)))
    modules = [transformer, pooling or Pooling(32), *after]
    model = SentenceTransformer(modules=modules, device="cpu", **(prompts or {}))
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"
