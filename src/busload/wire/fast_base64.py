"""Base64 for large values. pybase64 is tens of times faster than Python's own, and lets go of the GIL."""

try:
    from pybase64 import b64decode, b64encode
except ImportError:  # as on a host that was given a fixed set of packages
    from base64 import b64decode, b64encode  # type: ignore[assignment]

__all__ = ["b64encode", "decode", "encode"]


def encode(data: bytes) -> str:
    return b64encode(data).decode()


def decode(text: str) -> bytes:
    """Raises `ValueError`, even for a line break."""
    return b64decode(text, validate=True)
