"""The tokenizer and chat template that an adapter was trained with, which its folder may hold."""

import copy
import json
from typing import Any

import transformers

from busload.workers.engines.generation.adapters.adapter import Adapter, adapter_errors
from busload.workers.engines.protocol import fingerprint
from busload.workers.engines.snapshot import find_file
from busload.workers.engines.weights import require_vocabulary

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")


def adapters_tokenizer(adapter: Adapter, base: Any) -> tuple[Any, Any]:
    """Its tokenizer, with the base's parts for those that it lacks, and the chat template that it saved."""
    source = adapter.source
    with adapter_errors(adapter.name, source):
        if any(find_file(source, name) for name in _VOCABULARY_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source.model, revision=source.revision, trust_remote_code=source.trust_remote_code
            )
            require_vocabulary(tokenizer)
            template = tokenizer.chat_template or _saved_template(adapter)
        else:
            tokenizer, template = copy.copy(base), _saved_template(adapter)
    tokenizer.chat_template = template or base.chat_template
    return tokenizer, template


def tokenizer_key(tokenizer: Any) -> str:
    """Equal for tokenizers that read and end a request alike. Most trainers save a copy of the base's."""
    return fingerprint(
        templates=(tokenizer.chat_template, tokenizer.response_template),
        vocabulary=tokenizer.get_vocab(),
        ends=(tokenizer.bos_token, tokenizer.eos_token),
        sample=tokenizer.encode("A bus"),  # with whatever it puts around a text
    )


def _saved_template(adapter: Adapter) -> Any:
    if path := find_file(adapter.source, "chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    paths = (find_file(adapter.source, name) for name in ("chat_template.json", "tokenizer_config.json"))
    template = next(
        filter(None, (json.loads(path.read_bytes()).get("chat_template") for path in paths if path)), None
    )
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
