"""Each sentence-transformers module, in a tiny model: busload equals the stock library, or says why not."""

import functools
import importlib
import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.base.modules import Dense, Module, Normalize, Router, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.multi_vector_encoder.modules import HierarchicalTokenPooling, MultiVectorMask
from sentence_transformers.sentence_transformer.modules import (
    CNN,
    LSTM,
    BoW,
    CLIPModel,
    Dropout,
    LayerNorm,
    Pooling,
    StaticEmbedding,
    WeightedLayerPooling,
    WordEmbeddings,
    WordWeights,
)
from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer
from sentence_transformers.sparse_encoder.modules import (
    MLMTransformer,
    SparseAutoEncoder,
    SparseStaticEmbedding,
    SpladePooling,
)
from tokenizers import Tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from busload.errors import ItemError, ModelLoadError
from busload.kinds.embed import EmbedBody
from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder import rerank
from tests.support.encoders import TINY_LIMIT, TINY_TEXTS, load, save_tiny_transformer, vectors

pytestmark = pytest.mark.slow

WORDS = list("abcdefgh")
QWEN = {"num_key_value_heads": 2, "head_dim": 8}
TURNS = "{% for message in messages %}h {{ message.content }} {% endfor %}g"


class Parts:
    """Input modules, each from a folder of its own."""

    def __init__(self, folder):
        self._folders = (folder / str(number) for number in range(9))

    def bare(self, model_type="bert", template=None, **settings):
        folder = save_tiny_transformer(next(self._folders), model_type, **settings)
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return str(folder)

    def bert(self, seed=0, **options):
        return Transformer(self.bare(seed=seed), **options)

    def static(self, limit=None):
        rust = Tokenizer.from_file(f"{self.bare()}/tokenizer.json")
        if limit:
            rust.enable_truncation(limit)
        return StaticEmbedding(rust, embedding_dim=32)

    def words(self, **options):
        return WordEmbeddings(
            WhitespaceTokenizer(["pad", *WORDS], stop_words=()), torch.randn(9, 32), **options
        )

    def clip(self):
        tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
        text = {**tower, "vocab_size": 12, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        folder = self.bare("clip", text_config=text, vision_config={**tower, "image_size": 32})
        config = {"image_processor_type": "CLIPImageProcessor", "processor_class": "CLIPProcessor"}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(config))
        return CLIPModel(folder)


def routed(query, document):
    return Router.for_query_document(query, document)


def tokens_only(module_class, *arguments):
    return module_class(*arguments, module_input_name="token_embeddings")


# Each has its modules, and the most tokens that it reads of a query and of a document.
USUAL = (TINY_LIMIT, TINY_LIMIT)
EMBEDDERS = {
    **{
        f"Pooling: {mode}": (lambda parts, mode=mode: [parts.bert(), Pooling(32, mode)], USUAL)
        for mode in Pooling.POOLING_MODES
    },
    "Dense, LayerNorm, Dropout, Normalize": (
        lambda parts: [
            parts.bert(),
            Pooling(32),
            Dense(32, 8, use_residual=True),
            LayerNorm(8),
            Dropout(),
            Normalize(),
        ],
        USUAL,
    ),
    "Dense and Normalize on tokens": (
        lambda parts: [parts.bert(), tokens_only(Dense, 32, 8), tokens_only(Normalize), Pooling(8)],
        USUAL,
    ),
    "a last Normalize on tokens": (lambda parts: [parts.bert(), Pooling(32), tokens_only(Normalize)], USUAL),
    "WeightedLayerPooling": (
        lambda parts: [
            Transformer(parts.bare(output_hidden_states=True)),
            WeightedLayerPooling(32, num_hidden_layers=2, layer_start=1),
            Pooling(32),
        ],
        USUAL,
    ),
    "CNN": (lambda parts: [parts.bert(), CNN(32, 4), Pooling(12)], USUAL),
    "Transformer: lower case": (lambda parts: [parts.bert(do_lower_case=True), Pooling(32)], USUAL),
    "Transformer: its pooler": (
        lambda parts: [
            parts.bert(
                modality_config={"text": {"method": "forward", "method_output_name": "pooler_output"}},
                module_output_name="sentence_embedding",
            )
        ],
        USUAL,
    ),
    "Transformer: a length for each task": (
        lambda parts: [parts.bert(query_length=8, document_length=16), Pooling(32)],
        (8, 16),
    ),
    "Transformer: query expansion": (
        lambda parts: [parts.bert(query_expansion={"strategy": "fixed", "length": 12}), Pooling(32)],
        (12, TINY_LIMIT),
    ),
    **{
        f"Transformer: max_length in {group}": (
            lambda parts, group=group: [
                parts.bert(
                    processing_kwargs={group: {"max_length": 10, "truncation": True, "padding": "max_length"}}
                ),
                Pooling(32),
            ],
            (10, 10),
        )
        for group in ("text", "common")
    },
    "Transformer: a template that reads the task": (
        lambda parts: [
            Transformer(
                parts.bare("qwen3", "{% if task == 'query' %}a {% else %}b {% endif %}" + TURNS, **QWEN)
            ),
            Pooling(32, "lasttoken"),
        ],
        USUAL,
    ),
    "CLIPModel": (lambda parts: [parts.clip()], USUAL),
    "StaticEmbedding": (lambda parts: [parts.static()], (None, None)),
    "StaticEmbedding: a tokenizer that truncates": (lambda parts: [parts.static(10)], (10, 10)),
    "WordEmbeddings": (lambda parts: [parts.words(max_seq_length=10), Pooling(32)], (10, 10)),
    "WordWeights": (
        lambda parts: [parts.words(), WordWeights(["pad", *WORDS], {"a": 3.0, "b": 0.5}), Pooling(32)],
        (None, None),
    ),
    "LSTM": (lambda parts: [parts.words(), LSTM(32, 4), Pooling(8)], (None, None)),
    "Router: last": (
        lambda parts: [
            parts.bert(),
            Pooling(32),
            routed([Dense(32, 8), Normalize()], [Dense(32, 8), Normalize()]),
        ],
        USUAL,
    ),
    "Router: two transformers": (
        lambda parts: [routed([parts.bert(1, max_seq_length=8), Pooling(32)], [parts.bert(2), Pooling(32)])],
        (8, TINY_LIMIT),
    ),
    "Router: static queries": (
        lambda parts: [routed([parts.static()], [parts.bert(), Pooling(32)]), Normalize()],
        (None, TINY_LIMIT),
    ),
    "Router: mapped": (
        lambda parts: [
            parts.bert(),
            Pooling(32),
            Router(
                {"short": [Dense(32, 8)], "long": [Dense(32, 8)]},
                route_mappings={("query", None): "short", (None, "text"): "long"},
            ),
        ],
        USUAL,
    ),
}
RERANKERS = {
    "Transformer": lambda parts: [
        Transformer(
            parts.bare(auto=AutoModelForSequenceClassification, num_labels=1),
            transformer_task="sequence-classification",
        )
    ],
    "Pooling, Dense": lambda parts: [
        parts.bert(),
        Pooling(32, "cls"),
        Dense(32, 1, module_output_name="scores"),
    ],
    "LogitScore": lambda parts: [
        Transformer(
            parts.bare("qwen3", TURNS, auto=AutoModelForCausalLM, **QWEN), transformer_task="text-generation"
        ),
        LogitScore(4, 5),
    ],
}
REFUSED = {
    "BoW": (SentenceTransformer, lambda parts: [BoW(WORDS)], "BoW module makes no tokens"),
    "Router: two widths": (
        SentenceTransformer,
        lambda parts: [parts.bert(), Pooling(32), routed([Dense(32, 4)], [Dense(32, 8)])],
        "different widths",
    ),
    "Router: no default": (
        SentenceTransformer,
        lambda parts: [parts.bert(), Pooling(32), Router({"query": [Dense(32, 8)]}, allow_empty_key=False)],
        "itself cannot run it on a text.*route",
    ),
    "no Pooling": (SentenceTransformer, lambda parts: [parts.bert()], "itself cannot run it on a text"),
    "SpladePooling": (
        SparseEncoder,
        lambda parts: [MLMTransformer(parts.bare(auto=AutoModelForMaskedLM)), SpladePooling("max")],
        "sparse vectors",
    ),
    "SparseAutoEncoder": (
        SparseEncoder,
        lambda parts: [parts.bert(), Pooling(32), SparseAutoEncoder(32, 64, k=4, k_aux=8)],
        "sparse vectors",
    ),
    "SparseStaticEmbedding": (
        SparseEncoder,
        lambda parts: [SparseStaticEmbedding(AutoTokenizer.from_pretrained(parts.bare()))],
        "sparse vectors",
    ),
    "MultiVectorMask": (
        MultiVectorEncoder,
        lambda parts: [parts.bert(), MultiVectorMask(), HierarchicalTokenPooling(pool_factor=2)],
        "a vector for each token",
    ),
}


def save(family, modules, folder):
    torch.manual_seed(0)
    family(modules=modules(Parts(folder)), device="cpu").save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    @functools.cache
    def serve(name):
        folder = save(SentenceTransformer, EMBEDDERS[name][0], tmp_path_factory.mktemp("modules"))
        return load(folder, truncate=False, prompts={"query": "", "document": ""}), SentenceTransformer(
            folder, device="cpu"
        )

    return serve


@pytest.mark.parametrize("prompt_name", [None, "query", "document"])
@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_equal_the_stock_librarys(served, name, prompt_name):
    engine, stock = served(name)
    encode = getattr(stock, f"encode_{prompt_name}" if prompt_name else "encode")
    found = vectors(engine, TINY_TEXTS, prompt_name=prompt_name, truncate=True)
    np.testing.assert_allclose(found, encode(TINY_TEXTS, batch_size=1), atol=1e-4)


@pytest.mark.parametrize("prompt_name", ["query", "document"])
@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_text_fails_from_the_first_word_that_would_be_cut(served, name, prompt_name):
    engine, _ = served(name)
    limit = EMBEDDERS[name][1][prompt_name == "document"]
    slots = engine.prepare(EmbedBody(input=["a " * words for words in range(1, 60)], prompt_name=prompt_name))
    fitting = [slot for slot in slots if not isinstance(slot, ItemError)]
    assert len(fitting) in (range(limit - 3, limit + 1) if limit else [len(slots)])
    assert fitting[-1].tokens == (limit or fitting[-1].tokens)
    assert {slot.code for slot in slots[len(fitting) :]} <= {"input_too_long"}


@pytest.mark.parametrize("name", [name for name, (_, (_, limit)) in EMBEDDERS.items() if limit])
def test_the_published_limit_is_a_documents(served, name):
    assert served(name)[0].info.max_tokens == EMBEDDERS[name][1][1]


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_equal_the_stock_librarys(tmp_path, name):
    folder = save(CrossEncoder, RERANKERS[name], tmp_path)
    engine = load(folder, engine=rerank)
    found = engine.run(engine.prepare(RerankBody(query="a b", documents=TINY_TEXTS))).values
    expected = CrossEncoder(folder, device="cpu").predict(
        [("a b", text) for text in TINY_TEXTS], batch_size=1
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_is_refused_with_the_reason(tmp_path, name):
    family, modules, reason = REFUSED[name]
    with pytest.raises(ModelLoadError, match=reason):
        load(save(family, modules, tmp_path))


@pytest.mark.parametrize("name", [name for name in REFUSED if REFUSED[name][0] is not SentenceTransformer])
def test_modules_that_are_not_dense_are_known_without_the_models_own_word(tmp_path, name):
    family, modules, reason = REFUSED[name]
    folder = save(family, modules, tmp_path)
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("config_sentence_*"))
    with pytest.raises(ModelLoadError, match=reason):
        load(bare)


def test_no_module_is_left_out_of_this_sweep():
    families = ("base", "sentence_transformer", "cross_encoder", "sparse_encoder", "multi_vector_encoder")
    exported = {
        value
        for family in families
        for value in vars(importlib.import_module(f"sentence_transformers.{family}.modules")).values()
        if inspect.isclass(value) and issubclass(value, Module) and not inspect.isabstract(value)
    }
    # A LambdaTokenPooling cannot be saved.
    assert {module.__name__ for module in exported} - set(globals()) <= {"LambdaTokenPooling", "Asym"}
