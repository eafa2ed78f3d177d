from hypothesis import given
from hypothesis import strategies as st

from busload.batching.detokenizer import Detokenizer

PIECES = [b"a", b" b", b" ", b"", b"\xf0\x9f", b"\x9a", b"\x8c", b"\x8c\xf0\x9f", b"x\xc3", b"\xa9"]


def decode(tokens):
    """Like SentencePiece, it drops the first space."""
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace").removeprefix(" ")


def test_a_character_that_spans_tokens_is_held_until_whole():
    text = Detokenizer(decode)
    assert [text.feed(token) for token in (8, 9, 4, 5, 7, 5, 6)] == ["x", "é", "", "", "🚌", "", "🚌"]


def test_a_continuation_keeps_its_leading_space():
    assert Detokenizer(decode, context=[0]).feed(1) == " b"


@given(st.lists(st.integers(0, len(PIECES) - 1), max_size=30))
def test_the_pieces_join_into_the_text_of_all_the_tokens(tokens):
    text = Detokenizer(decode)
    assert "".join(map(text.feed, tokens)) + text.flush() == decode(tokens)
