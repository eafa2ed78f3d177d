"""A served model's own tokenizer, in a producer. It comes from Redis: no model, hub or torch is needed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from busload.errors import ConfigurationError, InvalidRequest, install_hint
from busload.wire.models import ModelInfo
from busload.wire.tokenizers import TokenizerSpec, find_prompt

if TYPE_CHECKING:
    from tokenizers import Encoding


class ServedTokenizer:
    """Safe to use from any thread. It lets go of the GIL while it works, and never truncates."""

    def __init__(self, packed: bytes) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            advice = install_hint("tokenizer")
            raise ConfigurationError(f"counting tokens needs the tokenizers library; {advice}") from None
        spec = TokenizerSpec.unpack(packed)
        try:
            self._rust = Tokenizer.from_str(spec.definition)
        except Exception as error:  # the library raises nothing narrower
            advice = "upgrade the tokenizers library to the worker's version"
            raise ConfigurationError(f"the model's tokenizer cannot be read ({error}); {advice}") from None
        self._rust.encode_special_tokens = spec.split_special_tokens
        self._prompts = spec.prompts
        self._default_prompt = spec.default_prompt
        self._extra_tokens = spec.extra_tokens

    def prompt(self, name: str | None) -> str:
        """What the model puts in front of a text, for a request with this `prompt_name`."""
        if name is None:
            return self._default_prompt
        return find_prompt(self._prompts, name) if name else ""

    def encode(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list["Encoding"]:
        """The tokens of each text, with their offsets in characters."""
        encodings: list[Encoding] = self._rust.encode_batch(texts, add_special_tokens=add_special_tokens)
        return encodings

    def spelling(self, token: int) -> str:
        """A token as the vocabulary has it."""
        return self._rust.id_to_token(token) or ""

    def count(self, texts: Sequence[str], prompt: str = "") -> list[int]:
        """How many tokens the model reads for each text, with the prompt and all else that it adds."""
        encodings = self._rust.encode_batch_fast([prompt + text for text in texts])
        return [len(encoding) + self._extra_tokens for encoding in encodings]


def no_tokenizer(model: ModelInfo) -> InvalidRequest:
    return InvalidRequest(
        f"no worker has published a tokenizer for {model.name!r}. One does when it runs an embed, rerank or "
        "classify model itself (not through --backend-url), and the model has one fast tokenizer",
        code="tokenizer_unavailable",
        param="model",
    )
