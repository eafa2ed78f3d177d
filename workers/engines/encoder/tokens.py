"""Turn texts and pairs into the tokens that a sentence-transformers model would make of them."""

import contextlib
import copy
import itertools
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Protocol, Self, TypeAlias

import torch
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Transformer
from tokenizers import Encoding
from transformers import PreTrainedModel

from busload.workers.engines.encoder.clipping import Clipper, TextOrPair, private_copy
from busload.workers.engines.encoder.limits import longest_input, shortest_limit, uncut
from busload.workers.engines.encoder.prompts import Prompt
from busload.workers.engines.weights import UnfitModel

# Tokenising this much takes some 20 ms and a few megabytes. Nobody should wait behind more than that.
_BULKY_CHARS = 2**15

# 64 bits each, so that packing a batch is a join. Unsigned, which Python fills twice as fast.
Ids: TypeAlias = "array[int]"
as_ids = partial(array, "Q")


@dataclass(slots=True)
class Tokenized:
    source: TextOrPair  # as much of it as can matter
    prompt: Prompt
    ids: Ids
    type_ids: Ids  # empty if the model takes none
    full_length: int  # of `source`, before truncation
    prompt_length: int  # the leading tokens that some models leave out of their pooling
    # The model's input for this item alone, if it is too bulky to be tokenised again with its batch.
    features: dict[str, Any] | None = field(default=None, compare=False)


class EncoderTokenizer(Protocol):
    def tokenize(self, sources: Sequence[TextOrPair], prompt: Prompt) -> list[Tokenized]:
        """Safe to call from any thread. Long sources should be clipped first."""

    def pad(self, batch: Sequence[Tokenized]) -> dict[str, Any]:
        """The input of the model's own forward pass, for items that agree on their prompt if it matters."""


class StockTokenizer:
    """The model's own preprocessing, whatever that is: chat templates, routers, static embeddings."""

    def __init__(self, model: BaseModel) -> None:
        self._limit = shortest_limit(model)
        self._usual = self._bulky = _Preprocessor(model)

    def set_bulky_apart(self) -> None:
        """Give bulky sources a preprocessor of their own, so that no other waits for them."""
        model = self._usual.model
        shared = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
        memo = {id(part): part for part in (*shared, *model.parameters(), *model.buffers())}
        self._bulky = _Preprocessor(copy.deepcopy(model, memo))

    def tokenize(self, sources: Sequence[TextOrPair], prompt: Prompt) -> list[Tokenized]:
        return [self._tokenize(source, prompt) for source in sources]

    def pad(self, batch: Sequence[Tokenized]) -> dict[str, Any]:
        if batch[0].features:
            return dict(batch[0].features)
        return self._usual([item.source for item in batch], batch[0].prompt)

    def _tokenize(self, source: TextOrPair, prompt: Prompt) -> Tokenized:
        bulky = sum(map(len, source)) > _BULKY_CHARS
        preprocess = self._bulky if bulky else self._usual
        features = preprocess([source], prompt)
        if "input_ids" not in features:
            module = type(preprocess.model[0]).__name__
            raise UnfitModel(f"its {module} module makes no tokens to batch by; run it in a --task")
        ids = features["input_ids"].flatten().tolist()
        type_ids = features["token_type_ids"].flatten().tolist() if "token_type_ids" in features else []
        full_length = len(ids)
        if self._limit and full_length >= self._limit:
            full_length = max(full_length, preprocess([source], prompt, cut=False)["input_ids"].numel())
        sizes = (full_length, features.get("prompt_length", 0))
        return Tokenized(source, prompt, as_ids(ids), as_ids(type_ids), *sizes, features if bulky else None)


class _Preprocessor:
    """A model's `preprocess`, one call at a time: a transformers tokenizer changes its settings on each."""

    def __init__(self, model: BaseModel) -> None:
        self.model = model
        self._lock = threading.Lock()

    def __call__(self, sources: Sequence[TextOrPair], prompt: Prompt, *, cut: bool = True) -> dict[str, Any]:
        inputs: list[Any] = [source[0] if len(source) == 1 else source for source in sources]
        with self._lock, contextlib.ExitStack() as stack:
            options = {} if cut else stack.enter_context(uncut(self.model))
            return dict(
                self.model.preprocess(inputs, prompt=prompt.text or None, **prompt.arguments, **options)
            )


# A text's tokens, as many as the model takes from the end that it keeps, and how many there were.
_TextTokens = tuple[Ids, int]


class _Template:
    """The special tokens that a tokenizer puts around one text or a pair, as a sample shows them.

    The tokenizer's own `post_process` takes three to four times as long.
    """

    def __init__(self, sample: Encoding, typed: bool) -> None:
        self.gaps = [as_ids()]  # before each text, and after the last
        # In order: each text's number, or None for a special token, with its type id.
        self._types: list[tuple[int | None, int]] = []
        for text, token, type_id in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
            if text is None:
                self.gaps[-1].append(token)
            elif (text, type_id) in self._types:
                continue
            else:
                self.gaps.append(as_ids())
            self._types.append((text, type_id))
        self.specials = sum(map(len, self.gaps))
        if not typed:
            self._types.clear()
        self.type_ids = lru_cache(512)(self._type_ids)

    def _type_ids(self, *lengths: int) -> Ids:
        """For texts of these lengths. Items share the result, so nothing may change it."""
        type_ids = as_ids()
        for text, type_id in self._types:
            type_ids += as_ids([type_id]) * (1 if text is None else lengths[text])
        return type_ids


class DirectTokenizer:
    """A private copy of the model's Rust tokenizer, with special tokens and truncation applied here.

    That tokenises each distinct text once, a query included, and learns its full length in the same pass.
    """

    def __init__(self, model: BaseModel, prompts: Iterable[Prompt], clipper: Clipper | None = None) -> None:
        transformer = model[0]
        is_plain = type(transformer) is Transformer and not transformer.processing_kwargs
        if not is_plain or shortest_limit(model) != longest_input(model):
            raise NotImplementedError("the model has preprocessing of its own")
        stock: Any = transformer.tokenizer
        self._rust = clipper.rust if clipper else private_copy(stock)
        self._limit = stock.model_max_length
        self._typed = "token_type_ids" in stock.model_input_names
        self._single = _Template(self._rust.encode("a"), self._typed)
        self._pair = _Template(self._rust.encode("a", "a"), self._typed)
        self._pad_id = stock.pad_token_id
        self._keeps_end = stock.truncation_side == "left"
        self._pads_left = stock.padding_side == "left"
        self._prompt_lengths: dict[Prompt, Any] = {
            prompt: model.preprocess(["a"], prompt=prompt.text).get("prompt_length", 0) for prompt in prompts
        }

    def keeping(self, *, end: bool) -> Self:
        """One that keeps a long text's end, or else its start."""
        other = copy.copy(self)
        other._keeps_end = end
        return other

    def tokenize(self, sources: Sequence[TextOrPair], prompt: Prompt) -> list[Tokenized]:
        prompted = [(prompt.text + source[0], *source[1:]) for source in sources] if prompt.text else sources
        encoded = self._encode(dict.fromkeys(itertools.chain.from_iterable(prompted)))
        prompt_length = self._prompt_lengths[prompt]
        items = []
        for source, texts in zip(sources, prompted, strict=True):
            fill = self._fill_single if len(texts) == 1 else self._fill_pair
            ids, type_ids, full_length = fill(*map(encoded.__getitem__, texts))
            items.append(Tokenized(source, prompt, ids, type_ids, full_length, prompt_length))
        return items

    def pad(self, batch: Sequence[Tokenized]) -> dict[str, Any]:
        width = max(len(item.ids) for item in batch)

        def padded(rows: Sequence[Sequence[int]], filler: int) -> torch.Tensor:
            gaps = (([filler] * (width - len(row)), list(row)) for row in rows)
            return torch.tensor([gap + row if self._pads_left else row + gap for gap, row in gaps])

        features: dict[str, Any] = {
            "modality": "text",
            "prompt_length": batch[0].prompt_length,
            "input_ids": padded([item.ids for item in batch], self._pad_id),
            "attention_mask": padded([[1] * len(item.ids) for item in batch], 0),
        }
        if self._typed:
            features["token_type_ids"] = padded([item.type_ids for item in batch], 0)
        return features

    def _encode(self, texts: Iterable[str]) -> dict[str, _TextTokens]:
        encoded = {}
        for group in _groups(texts):
            # This lets go of the GIL, and spreads the group over the cores.
            encodings = self._rust.encode_batch_fast(group, add_special_tokens=False)
            for text, encoding in zip(group, encodings, strict=True):
                ids = as_ids(encoding.ids)
                encoded[text] = self._truncate(ids, self._limit), len(ids)
        return encoded

    def _fill_single(self, text: _TextTokens) -> tuple[Ids, Ids, int]:
        ids, length = text
        template = self._single
        before, after = template.gaps
        ids = self._truncate(ids, self._limit - template.specials)
        return before + ids + after, template.type_ids(len(ids)), length + template.specials

    def _fill_pair(self, first: _TextTokens, second: _TextTokens) -> tuple[Ids, Ids, int]:
        texts, lengths = (first[0], second[0]), (first[1], second[1])
        template = self._pair
        before, between, after = template.gaps
        left, right = map(self._truncate, texts, _share_room(lengths, self._limit - template.specials))
        type_ids = template.type_ids(len(left), len(right))
        return before + left + between + right + after, type_ids, sum(lengths) + template.specials

    def _truncate(self, ids: Ids, room: int) -> Ids:
        if len(ids) <= room:
            return ids
        return ids[len(ids) - room :] if self._keeps_end else ids[:room]


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """Texts for one call. A call holds all their tokens at once, and takes threads that callers share."""
    group: list[str] = []
    chars = 0
    for text in texts:
        if group and chars + len(text) > _BULKY_CHARS:
            yield group
            group, chars = [], 0
        group.append(text)
        chars += len(text)
    yield group


def _share_room(lengths: Sequence[int], room: int) -> Sequence[int]:
    """How much of each of a pair survives `longest_first` truncation: the shorter gets up to half."""
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
