"""What the embedding and rerank engines share: a model on the fastest path that gives its own answers."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from sentence_transformers.base.model import BaseModel

from busload.errors import ConfigurationError, ItemError
from busload.workers.engines.cores import CoreShare
from busload.workers.engines.devices import dtype_name, free_memory, pick_device, pick_dtype
from busload.workers.engines.encoder_paths import Answers, EncoderPath, PackedPath, PaddedPath
from busload.workers.engines.encoder_row import Head
from busload.workers.engines.encoder_tokens import (
    DirectTokenizer,
    EncoderTokenizer,
    Source,
    StockTokenizer,
    Tokenized,
    longest_input,
)
from busload.workers.engines.linear import speed_up_linears
from busload.workers.engines.loading import weights_revision
from busload.workers.engines.protocol import EngineInfo, EngineOptions, Item, fingerprint

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=BaseModel)

# How far a fast path may stray from the stock forward pass at load, relative to the size of an answer.
_TOLERANCE = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.05, "int8": 0.3}

# Mixed lengths, two of them equal, with the case, spacing and scripts that tokenizers treat differently.
_PROBES = (
    "When does the bus leave?",
    "  Él dijo: «CAFÉ, 42 €»\n東京 🚌 ",
    "A bus leaves when it is full or when its time is up, and whoever comes late takes the next one. " * 3,
    "Tea",
    "When does the shop close?",
)
_MOST_PROBE_WORDS = 2**15

# Generous: a token's live activations come to about 16 times the model's width, and the GPU may be shared.
_ACTIVATION_WIDTHS = 128


@dataclass(frozen=True)
class Task:
    """What differs between embedding and reranking."""

    output: str  # the feature that holds the answers
    texts_per_item: int
    head: Callable[[], Head]  # raises NotImplementedError if the model's head cannot read a packed row


def load_model(kind: type[Model], options: EngineOptions) -> Model:
    int8 = options.dtype == "int8"
    if int8 and not _has_onnx():
        raise ConfigurationError("--dtype int8 needs ONNX Runtime: pip install 'busload[int8]'")
    if int8 and options.device not in (None, "auto", "cpu"):
        raise ConfigurationError("--dtype int8 runs on the CPU only; drop --device, or use float16 on a GPU")
    device = pick_device("cpu" if int8 else options.device)
    dtype = torch.float32 if int8 else pick_dtype(options.dtype, device)
    model = kind(
        options.model,
        device=str(device),
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
        model_kwargs={"dtype": dtype},
    )
    return model.to(dtype).eval()


class Encoder:
    def __init__(self, model: BaseModel, task: Task, options: EngineOptions) -> None:
        self._options = options
        self._device = model.device
        self._limit = longest_input(model)
        self._precision = "int8" if options.dtype == "int8" else dtype_name(next(model.parameters()).dtype)
        self._cores = CoreShare(options.threads)
        self.default_prompt = model.prompts.get(model.default_prompt_name or "") or ""
        self._tokenizer = self._pick_tokenizer(model, task)
        self._one_prompt_a_batch = isinstance(self._tokenizer, StockTokenizer) or not all(
            getattr(module, "include_prompt", True) for module in model.modules()
        )
        probes = self._tokenizer.tokenize(_sources(_PROBES, task), self.default_prompt)
        self._path = self._pick_path(model, task, probes)
        self.width = int(self._path.answer(probes).rows.shape[1])
        self._budget = self._default_budget(model)

    def describe(self, dimensions: int | None = None, **facts: object) -> EngineInfo:
        """`facts` are whatever else decides the answers."""
        options = self._options
        items, tokens = self._budget
        quantisation = "int8" if self._precision == "int8" else None
        return EngineInfo(
            fingerprint=fingerprint(
                weights=weights_revision(options), max_tokens=self._limit, quantisation=quantisation, **facts
            ),
            max_batch_size=options.max_batch_size or items,
            max_batch_tokens=options.max_batch_tokens or tokens,
            description=f"{self._path.name}, {self._precision}, {self._device}",
            device=str(self._device),
            max_tokens=self._limit,
            dimensions=dimensions,
        )

    def prepare(self, sources: Sequence[Source], prompt: str, *, truncate: bool) -> list[Item | ItemError]:
        key = prompt if self._one_prompt_a_batch else None
        return [_slot(item, truncate, key) for item in self._tokenizer.tokenize(sources, prompt)]

    def answer(self, batch: Sequence[Tokenized]) -> Answers:
        return self._path.answer(batch)

    def _pick_tokenizer(self, model: BaseModel, task: Task) -> EncoderTokenizer:
        stock = StockTokenizer(model)
        too_long = "one two " * (min(self._limit or 0, _MOST_PROBE_WORDS) // 2 + 1)
        sources = _sources((*_PROBES, too_long), task)
        with self._attempt("direct tokenising", logging.INFO):
            direct = DirectTokenizer(model, task.texts_per_item)
            for prompt in {"", *filter(None, model.prompts.values())}:
                if direct.tokenize(sources, prompt) != stock.tokenize(sources, prompt):
                    raise NotImplementedError("its tokens differ from the model's own preprocessing")
            return direct
        return stock

    def _pick_path(self, model: BaseModel, task: Task, probes: Sequence[Tokenized]) -> EncoderPath:
        """The first path that agrees with the stock forward pass. Checking it also warms it up."""
        expected = PaddedPath(model, task.output, StockTokenizer(model), self._cores).answer(probes).rows
        int8 = self._precision == "int8"

        def checked(path: EncoderPath) -> EncoderPath:
            errors = np.linalg.norm(path.answer(probes).rows - expected, axis=1)
            error = errors.max() / np.linalg.norm(expected, axis=1).mean()
            if not error <= _TOLERANCE[self._precision]:
                raise NotImplementedError(f"its answers differ from the stock forward pass by {error:.1%}")
            return path

        def parts() -> tuple[Any, Head, CoreShare]:
            if not isinstance(self._tokenizer, DirectTokenizer):
                raise NotImplementedError("the model has preprocessing of its own")
            return model[0].model.base_model, task.head(), self._cores

        if self._device.type == "cpu" and self._precision in ("float32", "int8") and _has_onnx():
            with self._attempt("ONNX Runtime", logging.INFO, required=int8):
                from busload.workers.engines.encoder_onnx import OnnxPath

                return checked(OnnxPath(*parts(), int8=int8))
        with self._attempt("the packed path", logging.WARNING), contextlib.ExitStack() as undo:
            packed = PackedPath(*parts())
            undo.callback(packed.release)
            checked(packed)
            undo.pop_all()
            self._speed_up(model, packed, checked)
            return packed
        padded = PaddedPath(model, task.output, self._tokenizer, self._cores)
        self._speed_up(model, padded, checked)
        return padded

    def _speed_up(self, model: BaseModel, path: EncoderPath, check: Callable[[EncoderPath], object]) -> None:
        """A model may read a layer's weight itself, so the swap to oneDNN is checked and can be undone."""
        layers = [(parent, *child) for parent in model.modules() for child in parent.named_children()]
        with self._attempt("oneDNN linear layers", logging.INFO):
            if speed_up_linears(model, rows=(16, 256)):
                check(path)
            return
        for parent, name, layer in layers:
            setattr(parent, name, layer)

    @contextlib.contextmanager
    def _attempt(self, what: str, level: int, *, required: bool = False) -> Iterator[None]:
        """Any failure of a faster way, on any model, only means going on to the next one."""
        try:
            yield
        except Exception as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            if required:
                message = f"{self._options.model} cannot run in int8, because {reason}; drop --dtype int8"
                raise ConfigurationError(message) from error
            log.log(level, "%s runs without %s: %s", self._options.model, what, reason)

    def _default_budget(self, model: BaseModel) -> tuple[int, int]:
        """Items and tokens. A CPU gains nothing from large batches; a GPU needs them to stay busy."""
        if self._device.type == "cpu":
            cores = min(max(self._cores.most, 2), 16)
            return 16 * cores, 512 * cores
        width = getattr(getattr(model.transformers_model, "config", None), "hidden_size", 1024)
        tokens = gpu_token_budget(free_memory(self._device), width * next(model.parameters()).element_size())
        return min(tokens // 16, 1024), tokens


def gpu_token_budget(free_bytes: int, state_bytes: int) -> int:
    """The largest power of two from 1,024 to 32,768 whose activations fit; `state_bytes` is one token's."""
    fitting = max(free_bytes // (_ACTIVATION_WIDTHS * state_bytes), 1024)
    return min(1 << fitting.bit_length() - 1, 32768)


def _has_onnx() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))


def _sources(texts: Sequence[str], task: Task) -> list[Source]:
    return [(text,) if task.texts_per_item == 1 else (texts[0], text) for text in texts]


def _slot(item: Tokenized, truncate: bool, key: Hashable) -> Item | ItemError:
    tokens = len(item.ids)
    if not item.source[-1] or not tokens:
        return ItemError("the text is empty; leave it out", code="empty_input")
    if item.full_length > tokens and not truncate:
        return ItemError(
            f"the input has {item.full_length} tokens and the model takes {tokens}; "
            "split it, or let it be cut with truncate=true",
            code="input_too_long",
        )
    return Item(item, tokens, item.full_length > tokens, key, identity=(item.prompt, item.source))
