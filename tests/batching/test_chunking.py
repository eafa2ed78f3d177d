import re
from itertools import count, islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from busload.batching import chunking
from busload.batching.chunking import Splitter


class Pattern:
    """A token is a match, and the model adds two."""

    def __init__(self, pattern):
        self._pattern = re.compile(pattern, re.DOTALL)
        self.longest = 0

    def token_starts(self, text):
        self.longest = max(self.longest, len(text))
        return [found.start() for found in self._pattern.finditer(text)]

    def count(self, text):
        return len(self.token_starts(text)) + 2


class Bytes(Pattern):
    """Several tokens begin at one character."""

    def token_starts(self, text):
        return [at for at, char in enumerate(text) for _ in char.encode()]


WORDS, CHARACTERS = Pattern(r"\S+"), Pattern(r"\S")
COUNTERS = [
    WORDS,
    CHARACTERS,
    Bytes(""),
    Pattern(r" \w+|."),  # a word that has lost its space falls apart into letters
    Pattern(r"\w{6,}|\S"),  # and so does a part of a long word
]
PARTS = [
    "bus",
    "timetable",
    " ",
    " ",
    "    ",
    ". ",
    "?",
    "\n",
    "\n\n",
    "東京",
    "。",
    "e\u0301",
    "🚌",
    ", ",
    "A",
    "\n# ",
    "\n==\n",
    "\n```\n",
    "<h1>",
    "</h1>",
]
texts = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=120).map("".join)


def texts_of(text, room, overlap=0, counter=WORDS):
    return [chunk.text for chunk in Splitter(counter, room + 2, overlap).split([text])]


@given(
    st.lists(texts, max_size=3), st.sampled_from(COUNTERS), st.integers(1, 30), st.integers(1, 99), st.data()
)
def test_chunks_fit_cover_the_text_and_are_its_slices(pieces, counter, room, block, data):
    overlap, text = data.draw(st.integers(0, room - 1)), "".join(pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "_MOST_BLOCK_CHARS", block)
        chunks = list(Splitter(counter, room + 2, overlap).split(pieces))
    for chunk in chunks:
        assert chunk.text == text[chunk.start : chunk.end] != ""
        assert counter.count(chunk.text) <= room + 2 or len(chunk.text) == 1
        assert len(chunk.text) <= block
    assert ((chunks[0].start, chunks[-1].end) if chunks else (0, 0)) == (0, len(text))
    for before, after in pairwise(chunks):
        assert before.start < after.start <= before.end < after.end
        assert overlap or after.start == before.end


@given(texts, st.integers(2, 30), st.data())
def test_no_more_than_the_overlap_is_repeated(text, room, data):
    overlap = data.draw(st.integers(0, room - 1))
    for before, after in pairwise(Splitter(CHARACTERS, room + 2, overlap).split([text])):
        assert len(CHARACTERS.token_starts(text[after.start : before.end])) <= overlap


@given(texts, st.sampled_from(COUNTERS))
def test_a_text_that_fits_is_one_chunk(text, counter):
    assert texts_of(text, max(1, counter.count(text) - 2), 0, counter) == [text] * bool(text)


@pytest.mark.parametrize(
    "chunks",
    [
        ["One two. Three four five.\n\n", "Six. Seven eight nine."],
        ["One two three four\nfive. ", "Six\nseven eight nine."],
        ['He said, "Go away right now." ', "Then he left too."],
        ["One two three four five. ", "See e.g. this or that."],
        ["all in lower case. ", "and so on and so forth"],
        ["one two three\nfour five six\n", "seven eight nine"],
        ["one two three four five six seven, ", "eight nine"],
        ["one two three four five six seven eight ", "nine"],
        ["बस रात को चलती है। ", "कुत्ते मुफ़्त में सफ़र करते हैं।"],
        ["متى تغادر الحافلة من هنا؟ ", "تغادر عند منتصف الليل تماما."],
    ],
)
def test_a_chunk_ends_at_the_best_break_in_reach(chunks):
    assert texts_of("".join(chunks), 8) == chunks


@pytest.mark.parametrize(
    "chunks",
    [
        ["「バスは来る。」", "犬は無料です。"],
        ["公共汽车晚上开，", "狗免费"],
        ["abcdefgh", "e\u0301fg"],
        ["abcdefg", "👩\u200d🔧"],
    ],
)
def test_a_text_without_spaces_is_cut_at_its_own_stops_and_never_inside_a_letter(chunks):
    assert texts_of("".join(chunks), 9, counter=CHARACTERS) == chunks


@pytest.mark.parametrize("overlap", [0, 3])
@pytest.mark.parametrize(
    "chunks",
    [
        ["# Fares\n\nOne two three.\n\n", "# Dogs\n\nFour five six."],
        ["# Fares\nOne two three.\n", "# Dogs\nFour five six."],
        ["One two three.\n\n", "# Pets\n\n## Dogs\n\nFour five six."],
        ["Fares\n=====\n\nOne two three.\n\n", "Dogs\n----\n\nFour five six."],
        ["One two three.\n\n", "Dogs\n~~~~\n\nFour five six seven."],
        ["One two three.\n\n", "====\nDogs\n====\n\nFour five six."],
        ["<p>One two three.</p>", '<h2 id="d">Dogs</h2>\n<p>Four five six seven eight.</p>'],
        ["```\nls\n```\n\nOne two.\n\n", "# Dogs\n\nThree four five."],
        ["One two.\n\n", "# Dogs\n\nThree four.\n\nFive six seven."],
        ["# A\n\nOne.\n\n# B\n\nTwo.\n\n", "# C\n\nThree four."],
    ],
)
def test_a_heading_starts_its_sections_chunk(chunks, overlap):
    assert texts_of("".join(chunks), 8, overlap) == chunks


@pytest.mark.parametrize("before", ["", "\n"])
def test_a_heading_is_not_a_chunk_of_its_own(before):
    chunks = [f"{before}# All about dogs\n\none two three four ", "five six."]
    assert texts_of("".join(chunks), 8) == chunks


@pytest.mark.parametrize("fence", ["```", "~~~"])
def test_a_comment_in_fenced_code_is_no_heading(fence):
    chunks = [f"Run:\n\n{fence}sh\n# list\nls\n{fence}\n\n", "One two three."]
    assert texts_of("".join(chunks), 8) == chunks


def test_fenced_code_may_be_longer_than_a_block():
    chunks = texts_of("```\n" + "a b\n# c d e\n\n" * 9000, 9)
    assert not any(chunk.startswith("#") for chunk in chunks)


def test_an_overlap_begins_with_a_sentence_or_else_a_word():
    assert texts_of("A b c d e. F g h. I j k.", 8, 4) == ["A b c d e. F g h. ", "F g h. I j k."]
    assert texts_of("a b c d e f g h i j", 6, 2) == ["a b c d e f ", "e f g h i j"]


@pytest.mark.parametrize("piece", ["Dogs travel free. ", " ", "x"])
def test_an_endless_text_is_read_a_few_blocks_at_a_time(piece):
    counter = Pattern(r"\S+")
    chunks = list(islice(Splitter(counter, 1000, 10).split(piece * 50_000 for _ in count()), 40))
    assert chunks[-1].end > 2**17 > 3 * 2**15 >= counter.longest
