"""What a producer needs to count a text's tokens as this model will."""

from collections.abc import Sequence
from typing import Any

from sentence_transformers.base.model import BaseModel
from tokenizers import Tokenizer

from busload.wire.tokenizers import TokenizerSpec
from busload.workers.engines.encoder.clipping import TextOrPair
from busload.workers.engines.encoder.prompts import Prompts
from busload.workers.engines.encoder.tokens import EncoderTokenizer


def tokenizer_spec(
    model: BaseModel, actual: EncoderTokenizer, prompts: Prompts, probes: Sequence[TextOrPair]
) -> TokenizerSpec:
    """The `probes` show what the model's preprocessing adds. Raises `NotImplementedError` if it has none."""
    stock = [part.tokenizer for part in model.modules() if part is not model and hasattr(part, "tokenizer")]
    definitions = {_definition(tokenizer) for tokenizer in stock}
    if len(definitions) != 1:
        raise NotImplementedError("it has several tokenizers, or none")
    rust = Tokenizer.from_str(definitions.pop())
    rust.no_padding()
    rust.no_truncation()
    rust.encode_special_tokens = getattr(stock[0], "split_special_tokens", False)
    extra_tokens = max(
        item.full_length - len(rust.encode(prompt.text + source[0], source[1] if source[1:] else None))
        for prompt in prompts.all
        for item, source in zip(actual.tokenize(probes, prompt), probes, strict=True)
    )
    return TokenizerSpec(
        definition=rust.to_str(),
        split_special_tokens=rust.encode_special_tokens,
        prompts={name: prompt.text for name, prompt in prompts.named.items()},
        default_prompt=prompts.default.text,
        extra_tokens=extra_tokens,
    )


def _definition(tokenizer: Any) -> str:
    rust = getattr(tokenizer, "backend_tokenizer", tokenizer)  # a static embedding holds the bare one
    if not isinstance(rust, Tokenizer):
        raise NotImplementedError("its tokenizer is not a fast one")
    definition: str = rust.to_str()
    return definition
