from hypothesis import given
from hypothesis import strategies as st

from busload.batching.stops import StopFilter


def test_no_part_of_a_stop_string_that_spans_pieces_is_released():
    stops = StopFilter(["END"])
    assert [stops.feed(piece) for piece in ("the E", "N", "D of", " it")] == ["the ", "", "", ""]
    assert stops.stopped
    assert stops.flush() == ""


def test_a_false_start_is_released_as_soon_as_it_is_one():
    stops = StopFilter(["END"])
    assert [stops.feed(piece) for piece in ("EN", "T", "E")] == ["", "ENT", ""]
    assert stops.flush() == "E"


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_stream_is_the_text_up_to_the_first_stop_string(pieces, strings):
    expected = ""
    for piece in pieces:
        expected += piece
        if found := [expected.index(string) for string in strings if string in expected]:
            expected = expected[: min(found)]
            break
    stops = StopFilter(strings)
    assert "".join(map(stops.feed, pieces)) + stops.flush() == expected
