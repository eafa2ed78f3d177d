"""What a producer needs to count a text's tokens as this model will."""

from collections.abc import Sequence

from sentence_transformers.base.model import BaseModel

from busload.wire.tokenizers import TokenizerSpec
from busload.workers.engines.encoder.clipping import TextOrPair, private_copy, rust_tokenizer
from busload.workers.engines.encoder.prompts import Prompts
from busload.workers.engines.encoder.tokens import EncoderTokenizer


def tokenizer_spec(
    model: BaseModel, actual: EncoderTokenizer, prompts: Prompts, probes: Sequence[TextOrPair]
) -> TokenizerSpec:
    """The `probes` show what the model's preprocessing adds. Raises `NotImplementedError` if it has none."""
    stock = [part.tokenizer for part in model.modules() if part is not model and hasattr(part, "tokenizer")]
    if len({rust_tokenizer(tokenizer).to_str() for tokenizer in stock}) != 1:
        raise NotImplementedError("it has several tokenizers, or none")
    rust = private_copy(stock[0])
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
