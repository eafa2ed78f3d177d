"""Models files: damaged ones are served or refused in words, and a key's line is found among lookalikes."""

import tomllib
from contextlib import suppress

from hypothesis import strategies as st

from busload.errors import ConfigurationError
from busload.settings.models_file import ModelsFile, line_of
from tests.fuzz.fuzzing import fuzz, spliced

SOUND = b"""[models.a]
embed = "./a"
prompt = { q = "q: " }
max_queued_bytes = "1GiB"
[models.b]
generate = "b"
adapter.c = "~/c"
"""
PIECES = [b"[", b"]", b"{}", b".", b"=", b'"', b"\n", b"inf", b"true", b"2027-01-01", b"\\u0000", b"\xff\xfe"]

# Each is a value, and most look like more than that.
VALUES = [
    "1",
    '"k0 = 1"  # k1 = 2',
    '"""\n[models.m1]\nk1 = 2\n"""',
    "'''\nk2 = \"\"\"\n'''",
    "[\n[1],\n{ k1 = 2 },\n]",
    '"\u2028k3 = 1"',
]
tables = st.lists(st.lists(st.sampled_from(VALUES), max_size=4), min_size=1, max_size=3)


@fuzz(content=spliced(st.just(SOUND), PIECES))
def test_a_damaged_file_raises_nothing_but_a_refusal(tmp_path, content):
    (path := tmp_path / "models.toml").write_bytes(content)
    with suppress(ConfigurationError):
        assert ModelsFile(path, lambda kind: {}, ()).read(beside=[])


@fuzz(tables=tables, gap=st.sampled_from(["", "\n", "# [models.m2] k0 = 1\n"]), has_headers=st.booleans())
def test_every_key_is_found_at_its_line(tables, gap, has_headers):
    text, lines = "", {}
    for number, values in enumerate(tables):
        name = f"m{number}"
        if has_headers:
            lines["models", name] = text.count("\n") + 1
            text += f"  [models.{name}]\n{gap}"
        for index, value in enumerate(values):
            lines["models", name, f"k{index}"] = text.count("\n") + 1
            text += ("" if has_headers else f"models.{name}.") + f"k{index} = {value}\n{gap}"
    tomllib.loads(text)
    assert {keys: line_of(text, keys) for keys in lines} == lines
