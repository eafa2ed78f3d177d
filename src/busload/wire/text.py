"""Text that any JSON encoder and tokenizer will take."""

from typing import Any


def is_sound(text: str) -> bool:
    """Whether it holds no half of a surrogate pair. Encoding is the quickest way to look."""
    try:
        return text.isascii() or bool(text.encode("utf-16"))
    except UnicodeEncodeError:
        return False


def mend(text: str) -> str:
    """Replace each half of a split surrogate pair with U+FFFD, and join the halves that still meet."""
    if is_sound(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def mend_all(value: Any) -> Any:
    """`mend` every string in a JSON-like value."""
    if isinstance(value, str):
        return mend(value)
    if isinstance(value, list | tuple):
        return [mend_all(member) for member in value]
    if isinstance(value, dict):
        return {mend_all(key): mend_all(member) for key, member in value.items()}
    return value
