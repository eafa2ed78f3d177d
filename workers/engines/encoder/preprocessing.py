"""From a request's texts to a batch's items. Each short cut is first tried against the model's own way."""

import contextlib
import logging
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Transformer

from busload.errors import InvalidRequest, ItemError
from busload.kinds.classify import ClassifyBody
from busload.kinds.embed import EmbedBody
from busload.kinds.rerank import RerankBody
from busload.workers.engines.encoder.clipping import Clipper, TextOrPair
from busload.workers.engines.encoder.limits import longest_input, shortest_limit
from busload.workers.engines.encoder.prompts import Prompts
from busload.workers.engines.encoder.published import tokenizer_spec
from busload.workers.engines.encoder.tokens import (
    DirectTokenizer,
    EncoderTokenizer,
    StockTokenizer,
    Tokenized,
)
from busload.workers.engines.failures import first_line
from busload.workers.engines.protocol import EngineOptions, Item

log = logging.getLogger(__name__)

# Mixed lengths, two of them equal, with the case, spacing and scripts that tokenizers treat differently.
SAMPLES = (
    "When does the bus leave?",
    "  Él dijo: «CAFÉ, 42 €»\n東京 🚌 ",
    "A bus leaves when it is full or when its time is up, and whoever comes late takes the next one. " * 2,
    "Tea",
    "When does the shop close?",
)
_MOST_SAMPLE_WORDS = 2**15


@dataclass(slots=True)
class EncoderPayload:
    """An item's payload."""

    text: Tokenized
    form: Any  # what its engine is to make of the model's answer


class Preprocessing:
    """`texts_per_item` has 1 if the model takes texts, and 2 if it takes pairs."""

    def __init__(
        self, model: BaseModel, stock: StockTokenizer, texts_per_item: Sequence[int], options: EngineOptions
    ) -> None:
        self._options = options
        self._texts_per_item = texts_per_item
        self._direction = getattr(getattr(model, "tokenizer", None), "truncation_side", "right")
        self.prompts = Prompts(model, options.prompts)
        self._clipper = self._checked_clipper(model, stock)
        self.tokenizer = self._fastest_tokenizer(model, stock)
        self.limit = self._document_limit(model, stock)
        self.published: bytes | None = None
        with self._attempt("a tokenizer for chunking and /tokenize"):
            self.published = tokenizer_spec(model, self.tokenizer, self.prompts, self.sources(SAMPLES)).pack()
        self.one_prompt_per_batch = (
            self.tokenizer is stock
            or any(prompt.task for prompt in self.prompts.all)
            or not all(getattr(module, "include_prompt", True) for module in model.modules())
        )

    def prepare(
        self, sources: Sequence[TextOrPair], body: EmbedBody | RerankBody | ClassifyBody, form: Hashable
    ) -> list[Item | ItemError]:
        prompt = self.prompts.find("" if isinstance(body, ClassifyBody) else body.prompt_name)
        may_cut = self._options.truncate if body.truncate is None else body.truncate
        may_lack_one = not isinstance(body, EmbedBody) and body.allow_empty  # of a pair's texts

        def slot(item: Tokenized, sent: TextOrPair) -> Item | ItemError:
            tokens = len(item.ids)
            if not (tokens and (any(item.source) if may_lack_one else item.source[-1])):
                return ItemError("the text is empty; leave it out", code="empty_input")
            if (is_cut := item.full_length > tokens) and not may_cut:
                return _too_long(item.full_length if item.source == sent else f"more than {tokens}", tokens)
            identity = prompt, item.source, body.truncation_direction, form
            key = prompt if self.one_prompt_per_batch else None
            return Item(EncoderPayload(item, form), tokens, is_cut, key, identity)

        clipper, tokenizer = self._cutting_from(body.truncation_direction)
        clipped = clipper.clip(sources, prompt.text) if clipper else sources
        return list(map(slot, tokenizer.tokenize(clipped, prompt), sources))

    def shortened(self, documents: list[str], tokens: int) -> list[str]:
        """The start of each document, up to so many tokens."""
        if self.limit and tokens >= self.limit:
            return documents
        if not self._clipper:
            raise _unsupported("max_tokens_per_doc", "does not show where its tokens end")
        return [self._clipper.first_tokens(document, tokens) for document in documents]

    def sources(self, texts: Sequence[str]) -> list[TextOrPair]:
        """These texts in each form that the model takes."""
        return [(texts[0], text)[-count:] for count in self._texts_per_item for text in texts]

    def _cutting_from(self, direction: str | None) -> tuple[Clipper | None, EncoderTokenizer]:
        if direction in (None, self._direction):
            return self._clipper, self.tokenizer
        if not isinstance(self.tokenizer, DirectTokenizer):
            raise _unsupported("truncation_direction", f"always cuts from the {self._direction}")
        end = direction == "left"
        return self._clipper and self._clipper.keeping(end=end), self.tokenizer.keeping(end=end)

    def _checked_clipper(self, model: BaseModel, stock: StockTokenizer) -> Clipper | None:
        if not (limit := longest_input(model)):
            return None
        with self._attempt("clipping long texts"):
            parts: list[Any] = [part for part in model.modules() if isinstance(part, Transformer)]
            if len({part.tokenizer.backend_tokenizer.to_str() for part in parts}) != 1:
                raise NotImplementedError("it has several tokenizers, or none of transformers'")
            clipper = Clipper(parts[0].tokenizer, limit)
            # A word of the sample takes four characters, on average.
            sources = self.sources(("Tea", _long_sample(min(clipper.shortest // 3, 4 * _MOST_SAMPLE_WORDS))))
            for prompt in {prompt.task: prompt for prompt in reversed(self.prompts.all)}.values():
                clipped = stock.tokenize(clipper.clip(sources, prompt.text), prompt)
                for ours, theirs in zip(clipped, stock.tokenize(sources, prompt), strict=True):
                    if (ours.ids, ours.type_ids) != (theirs.ids, theirs.type_ids) or len(theirs.ids) > limit:
                        raise NotImplementedError("it truncates in a way of its own")
            return clipper
        return None

    def _fastest_tokenizer(self, model: BaseModel, stock: StockTokenizer) -> EncoderTokenizer:
        sources = self.sources((*SAMPLES, _past_limit(model)))
        with self._attempt("direct tokenising"):
            direct = DirectTokenizer(model, self.prompts.all, self._clipper)
            for prompt in self.prompts.all:
                if direct.tokenize(sources, prompt) != stock.tokenize(sources, prompt):
                    raise NotImplementedError("its tokens differ from the model's own preprocessing")
            return direct
        with self._attempt("a second tokenizer for bulky texts"):
            stock.set_bulky_apart()
        return stock

    def _document_limit(self, model: BaseModel, stock: StockTokenizer) -> int | None:
        """The most tokens of a document that are read, which can be fewer than the model states."""
        stated = longest_input(model)
        if shortest_limit(model) == stated:
            return stated
        prompt = self.prompts.named.get("document", self.prompts.default)
        item = stock.tokenize(self.sources([_past_limit(model)]), prompt)[0]
        return len(item.ids) if item.full_length > len(item.ids) else stated

    @contextlib.contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Any failure of a faster way, on any model, only means going on to the next one."""
        try:
            yield
        except Exception as error:
            log.info("%s runs without %s: %s", self._options.model, what, first_line(error))


def _long_sample(words: int) -> str:
    """A text in which no stretch repeats, so that it shows which part of it was kept."""
    return " ".join(random.Random(0).choices(("a", "b", "one", "two", "seven", "buses"), k=words))


def _past_limit(model: BaseModel) -> str:
    return _long_sample(min(longest_input(model) or shortest_limit(model) or 0, _MOST_SAMPLE_WORDS) + 8)


def _too_long(length: int | str, limit: int) -> ItemError:
    return ItemError(
        f"the input has {length} tokens and the model takes {limit}; split it (a file job does with "
        "--chunk-tokens), or let it be cut with truncate=true or `busload worker --truncate`",
        code="input_too_long",
    )


def _unsupported(param: str, reason: str) -> InvalidRequest:
    message = f"{param} is not supported by this model, whose own preprocessing {reason}"
    return InvalidRequest(message, code="unsupported_parameter", param=param)
