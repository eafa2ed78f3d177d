"""One architecture as one kind: busload must give the stock library's answers, or refuse to load it."""

from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers.models.auto import modeling_auto as auto

from busload.errors import BusloadError
from busload.kinds import KINDS
from busload.workers.engines.hardware import probe_length
from busload.workers.engines.protocol import EngineOptions
from busload.workers.runtime.lifecycle.engine_loader import load_engine
from tests.support.generation import Driver
from tests.sweep.tiny import save_checkpoint

# A token is a byte. One text is past every window, two are of one length, and two begin alike.
TEXTS = [
    "A bus",
    "The kettle is on, and the spoons are in the drawer by the sink, unless somebody has moved them again.",
    "Z",
    "The kettle is on, and the spoons are wet.",
    "A cab",
]
QUERY = "Where?"
NEW_TOKENS = 10
TOLERANCE = 2e-3
OPTIONS = {"device": "cpu", "dtype": "float32", "threads": 1}

CAUSAL = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
SEQ2SEQ = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys()
CLASSIFIERS = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.keys()
MASKED = auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys()
TEXT = CAUSAL | SEQ2SEQ | CLASSIFIERS | MASKED | auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES.keys()


class Verdict(NamedTuple):
    # "equal", "refused" or "wrong". With no stock answer: "unusable" if it is refused, or else "unchecked".
    outcome: str
    detail: str  # the path, or the reason


class Sweep(NamedTuple):
    model_types: set[str]
    save: Callable  # (folder, model_type)
    stock: Callable  # (folder) -> a row of numbers for each text, taken alone
    load: Callable  # (folder) -> an engine's description, and a function that gives its rows


def judge(kind, model_type, folder):
    sweep = SWEEPS[kind]
    try:
        sweep.save(folder, model_type)
    except Exception as error:
        return Verdict("unchecked", f"no tiny checkpoint: {_line(error)}")
    try:
        with torch.no_grad():
            expected = sweep.stock(folder)
    except Exception as error:
        expected = error
    try:
        # A large model on a CPU gets only short probes at load, so this one gets no more.
        with mock.patch.object(probe_length, "LONG_CONTEXT", 40):
            path, answer = sweep.load(folder)
    except BusloadError as error:
        outcome = "unusable" if isinstance(expected, Exception) else "refused"
        return Verdict(outcome, error.message.replace(str(folder), "MODEL"))
    if isinstance(expected, Exception):
        return Verdict("unchecked", f"the stock library fails: {_line(expected)}")
    try:
        distance = np.max([_distance(*rows) for rows in zip(answer(), expected, strict=True)])
    except Exception as error:
        return Verdict("wrong", f"{path}: {_line(error)}")
    return (
        Verdict("equal", path)
        if distance <= TOLERANCE
        else Verdict("wrong", f"{path}: off by {distance:.2g}")
    )


def _distance(found, expected):
    found, expected = np.ravel(found), np.ravel(expected)
    assert found.shape == expected.shape, f"{found.size} numbers in place of {expected.size}"
    return np.abs(found - expected).max() / max(1, np.abs(expected).max())


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _generator_class(config):
    is_seq2seq = config.model_type in SEQ2SEQ and (
        config.is_encoder_decoder or config.model_type not in CAUSAL
    )
    return transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM


def _save_generator(folder, model_type):
    if model_type in SEQ2SEQ:
        save_checkpoint(folder, model_type, transformers.AutoModelForSeq2SeqLM)
    elif model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:  # published with its image encoder
        save_checkpoint(folder, model_type, transformers.AutoModelForImageTextToText)
    else:
        settings = {"is_decoder": True} if model_type in MASKED else {}
        save_checkpoint(folder, model_type, transformers.AutoModelForCausalLM, **settings)


def _stock_generator(folder):
    """Each greedy token's log-probability, which shows an error too small to change the token."""
    loader = _generator_class(transformers.AutoConfig.from_pretrained(folder))
    model = loader.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
    options["eos_token_id"] = tokenizer.eos_token_id
    rows = []
    for text in TEXTS:
        ids = torch.tensor([tokenizer.encode(text)])
        output = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **options
        )
        tokens = output.sequences[0, -len(output.logits) :].tolist()
        steps = zip(output.logits, tokens, strict=True)
        rows.append([logits[0].log_softmax(-1)[token] for logits, token in steps])
    return rows


def _load_generator(folder):
    driver = Driver(str(folder), kv_cache_bytes=2**24, **OPTIONS)

    def answer():
        rows = []
        for stream in driver.staggered(TEXTS, max_tokens=NEW_TOKENS, logprobs=0):
            assert not stream.last.error, stream.last.error
            rows.append([entry["logprob"] for delta in stream.deltas for entry in delta.logprobs or ()])
        return rows

    return driver.engine.info.description, answer


def _encoder(kind, fields, as_row=lambda value: value):
    def load(folder):
        engine = load_engine(KINDS[kind], EngineOptions(str(folder), **OPTIONS))
        body = KINDS[kind].body.parse(fields)
        return engine.info.description, lambda: map(as_row, engine.run(engine.prepare(body)).values)

    return load


def _stock_classifier(folder):
    pipeline = transformers.pipeline("text-classification", str(folder), top_k=None, dtype=torch.float32)
    return [
        [label["score"] for label in sorted(row, key=lambda label: label["label"])] for row in pipeline(TEXTS)
    ]


def _with_labels(count):
    return lambda *place: save_checkpoint(
        *place, transformers.AutoModelForSequenceClassification, num_labels=count
    )


SWEEPS = {
    "generate": Sweep(CAUSAL | SEQ2SEQ, _save_generator, _stock_generator, _load_generator),
    "embed": Sweep(
        TEXT & auto.MODEL_MAPPING_NAMES.keys(),
        lambda *place: save_checkpoint(*place, transformers.AutoModel),
        lambda folder: SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1),
        _encoder("embed", {"input": TEXTS}),
    ),
    "classify": Sweep(
        set(CLASSIFIERS),
        _with_labels(3),
        _stock_classifier,
        _encoder("classify", {"input": TEXTS}, lambda labels: [label.score for label in labels]),
    ),
    "rerank": Sweep(
        set(CLASSIFIERS),
        _with_labels(1),
        lambda folder: CrossEncoder(str(folder), device="cpu").predict(
            [(QUERY, text) for text in TEXTS], batch_size=1
        ),
        _encoder("rerank", {"query": QUERY, "documents": TEXTS}),
    ),
}
