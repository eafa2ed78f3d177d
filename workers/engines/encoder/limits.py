"""Where a model's modules cut a text, each in its own way and none with a word."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Router, Transformer
from tokenizers import Tokenizer

_UNLIMITED = 2**31


def longest_input(model: BaseModel) -> int | None:
    """The limit in tokens that the model states. One that has none gives None, infinity or a huge number."""
    limit = model.max_seq_length
    return int(limit) if limit is not None and limit < _UNLIMITED else None


def shortest_limit(model: BaseModel) -> int | None:
    """No shorter text is cut, on any route or for any task."""
    limits = [
        limit for module in _modules(model) for limit in _limits(module) if limit and limit < _UNLIMITED
    ]
    return int(min(limits)) if limits else None


@contextlib.contextmanager
def uncut(model: BaseModel) -> Iterator[dict[str, Any]]:
    """Lift every limit, and give the arguments with which `preprocess` then keeps a whole text."""
    groups = {"text"}
    with contextlib.ExitStack() as restore:
        for module in _modules(model):
            groups |= {"common", "chat_template"} & set(getattr(module, "processing_kwargs", ()))
            if truncation := _truncation(module):
                restore.callback(module.tokenizer.enable_truncation, **truncation)
                module.tokenizer.no_truncation()
            elif limit := vars(module).get("max_seq_length"):
                restore.callback(setattr, module, "max_seq_length", limit)
                module.max_seq_length = _UNLIMITED
        settings = {group: {"truncation": False, "padding": False} for group in groups}
        settings["text"]["verbose"] = False
        yield {"processing_kwargs": settings}


def _modules(model: BaseModel) -> Iterator[Any]:
    return (module for module in model.modules() if not isinstance(module, BaseModel | Router))


def _limits(module: Any) -> Iterator[float | None]:
    yield getattr(module, "max_seq_length", None)
    yield _truncation(module).get("max_length")
    if isinstance(module, Transformer):
        yield from (module.query_length, module.document_length)
        groups: list[Any] = list(module.processing_kwargs.values())
        yield from (group.get("max_length") for group in groups)
        yield module.query_expansion and module.query_expansion["length"]


def _truncation(module: Any) -> dict[str, Any]:
    """A static embedding states no limit, and keeps whatever its tokenizer was saved with."""
    tokenizer = getattr(module, "tokenizer", None)
    return (tokenizer.truncation or {}) if isinstance(tokenizer, Tokenizer) else {}
