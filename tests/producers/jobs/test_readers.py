"""Files as people save them give the rows of clean ones."""

import csv
import gzip
import io
import json
import pickle
import struct
import tarfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from busload import JobError
from tests.producers.jobs.files import pairs, parquet_of, rows_in

CLEAN = 'id,text\n007,"A kettle, boiling"\n008,Un café – 5 €\n009,"She said ""no""\nand left"\n'
ROWS = [("007", "A kettle, boiling"), ("008", "Un café – 5 €"), ("009", 'She said "no"\nand left')]
SEMICOLONS = 'id;text\n007;A kettle, boiling\n008;Un café – 5 €\n009;"She said ""no""\nand left"\n'
JSONL = (
    '{"id": "007", "text": "A kettle, boiling"}\n{"id": "008", "text": "Un café – 5 €"}\n'
    '{"id": "009", "text": "She said \\"no\\"\\nand left"}\n'
)


@pytest.fixture(scope="module")
def rows_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return lambda name, content, **options: rows_in(folder / name, content, **options)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "no last line end": lambda text: text.rstrip(),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n", 2) + "\n\n",
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CLEAN), ("a.jsonl", JSONL), ("csv", CLEAN), ("j", JSONL)]
)
def test_the_way_a_file_was_saved_changes_no_row(rows_of, name, text, save):
    assert pairs(rows_of(name, save(text), id_column="id")) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "sep=;\n" + SEMICOLONS,
        "Chunks, exported in March\n\n" + CLEAN,
        "Chunks;\n;\n" + SEMICOLONS + ";\n",
        "Chunks\n" + CLEAN.replace("text", "body"),
        CLEAN.replace("id,text", " ID ,Text"),
        CLEAN.replace("008", "\ufeffid,text\n008"),
        CLEAN.replace("id,", "id, ").replace("007,", "007, ").replace("008,", "008, "),
    ],
)
def test_the_way_a_table_was_laid_out_changes_no_row(rows_of, text):
    assert pairs(rows_of("a.csv", text, id_column="id")) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Yes, a kettle\n\nNo, a spoon\n"),
        ("-piped", "Yes, a kettle\nNo, a spoon"),
        ("-piped", 'text\n"Yes, a kettle"\n"No, a spoon"\n'),
        ("-piped", 'n,body\n5,"Yes, a kettle"\n6,"No, a spoon"\n'),
        ("a.csv", "Text\nYes, a kettle\nNo, a spoon\n"),
        ("a.csv", "My chunks\n\ntext\nYes, a kettle\nNo, a spoon\n"),
        ("a.csv", "body\nYes, a kettle\nNo, a spoon\n"),
        ("a.csv", ',body\n0,"Yes, a kettle"\n1,"No, a spoon"\n'),
        ("a.jsonl", '{"n": 5, "body": "Yes, a kettle"}\n{"n": 6, "Body": "No, a spoon"}\n'),
        ("a.jsonl", '"Yes, a kettle"\n"No, a spoon"\n'),
        ("a.parquet", parquet_of(n=[5, 6], body=["Yes, a kettle", "No, a spoon"])),
        ("a.parquet.gz", gzip.compress(parquet_of(TEXT=["Yes, a kettle", "No, a spoon"], lang=["en", "en"]))),
    ],
    ids=lambda value: repr(value[:12]) if isinstance(value, str) else "",
)
def test_a_lone_text_column_needs_no_flag_and_rows_are_numbered(rows_of, name, text):
    assert pairs(rows_of(name, text)) == [(1, "Yes, a kettle"), (2, "No, a spoon")]


@pytest.mark.parametrize(
    ("name", "content", "flag"),
    [
        ("a.csv", "title,body\nA kettle,It boils\n", "--column"),
        ("a.csv", "text,text\none,two\n", "several columns"),
        ("a.csv", "1,A kettle boils.\n2,A spoon stirs.\n", "--header-line 0"),
        ("a.csv", "A kettle boils.\nspoon\n", "--header-line 0"),
        ("a.csv", "word\nkettle\ntext\nspoon\n", "--header-line"),
        ("a.txt", "red,green\nblue,pink\n", "--input-format text"),
        ("a.txt", "Чайник закипел, и мы сели пить чай.\n".encode("cp1251") * 3, "--encoding"),
        ("a.txt", "やかんが沸いたので、お茶を飲みました。\n".encode("shift_jis") * 3, "--encoding"),
        ("a.json", '[\n{"text": "a kettle"},\n{"text": "a spo', "cut short from line 3"),
        ("a.json", '[\n{"text": "a kettle"}\n{"text": "a spoon"}]', "damaged"),
        ("a.json", '{"rows": [\n{"text": "a kettle"},\n{"text": "a spoon"}\n]}', "jq -c"),
        ("-piped", '{"rows": [\n{"text": "a kettle"},\n{"text": "a spoon"}\n]}', "jq -c"),
        ("-piped", '{\n  "text": "a kettle"\n}\n{\n  "text": "a spoon"\n}\n', "jq -c"),
        ("a.json", '// rows\n[\n{"text": "a kettle"},\n{"text": "a spoon"}\n]', "around the array"),
        ("a.jsonl", '[{"text": "a"}]\n[{"text": "b"}]\n', "no JSON objects"),
        ("a.csv", b"PK\x03\x04 and so on", "save it as CSV"),
        ("a.txt.gz", gzip.compress(b"a kettle\n" * 99)[:-9], "cut short"),
        ("a.parquet", parquet_of(text=["a"])[:-9], "not a whole Parquet file"),
        ("a.parquet", parquet_of(text=[1, 2]), "--column"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_file_that_is_ambiguous_or_unreadable_is_refused_with_the_way_out(rows_of, name, content, flag):
    with pytest.raises(JobError, match=flag):
        rows_of(name, content)


def test_flags_settle_what_is_ambiguous(rows_of):
    bare = rows_of("a.csv", "7,A kettle.\n8,A spoon.\n", header_line=0, column="2", id_column="1")
    assert pairs(bare) == [("7", "A kettle."), ("8", "A spoon.")]
    assert pairs(rows_of("a.csv", "word\ntext\n", header_line=1)) == [(1, "text")]
    assert pairs(rows_of("a.txt", "red,green\n", input_format="text")) == [(1, "red,green")]
    assert pairs(rows_of("a.txt", "Чайник\n".encode("cp1251"), encoding="cp1251")) == [(1, "Чайник")]
    assert pairs(rows_of("a.csv", "n:text\n1:a, b\n", delimiter=":")) == [(1, "a, b")]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет", "cp1251"), ("Dziękuję", "cp1250"), ("café", "cp1252")]
)
def test_a_legacy_encoding_is_read_only_if_it_is_named(rows_of, name, text, encoding):
    content = f"text\nplain\n{text}\n".encode(encoding)
    with pytest.raises(JobError, match=r"line 3 is not UTF-8.*--encoding"):
        rows_of(name, content)
    assert rows_of(name, content, encoding=encoding)[-1].text == text


def test_a_stray_byte_is_found_after_a_megabyte_of_ascii(rows_of):
    with pytest.raises(JobError, match="line 1,001 is not UTF-8"):
        rows_of("a.txt", (("plain " * 200 + "\n") * 1000 + "café").encode("cp1252"))


def arrow_of(new_writer):
    table = pa.table({"text": ["a kettle", "a spoon"]})
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


BINARY = {
    "Arrow's file": arrow_of(pa.ipc.new_file),
    "Arrow's stream": arrow_of(pa.ipc.new_stream),
    "a pickle": pickle.dumps(["a kettle", "a spoon"]),
    "a tar header": tarfile.TarInfo("a kettle").tobuf(),
    "small numbers": struct.pack("<20h", *range(1, 21)),
    "protobuf": b"\n\x06kettle\x12\x05spoon\x18\x01",
}


@pytest.mark.parametrize("options", [{}, {"input_format": "text"}, {"encoding": "latin-1"}], ids=str)
@pytest.mark.parametrize("content", BINARY.values(), ids=BINARY)
def test_binary_data_is_never_read_as_text(rows_of, content, options):
    with pytest.raises(JobError, match=r"binary|Arrow"):
        rows_of("a.bin", content, **options)


@pytest.mark.parametrize(("content", "reason"), [(BINARY["a pickle"], "binary"), (b"a\ncaf\xe9", "line 2")])
def test_a_document_that_is_not_text_is_a_failed_row(rows_of, content, reason):
    (row,) = rows_of("a.md", content, input_format="document")
    assert row.error.code == "bad_encoding" and reason in row.error.message


def test_a_control_character_may_be_the_delimiter(rows_of):
    assert pairs(rows_of("a", "n\x01text\n1\x01a\n2\x01b\n", delimiter="\x01")) == [(1, "a"), (2, "b")]


RECORDS = [json.loads(line) for line in JSONL.splitlines()]
ARRAYS = {
    "one line": json.dumps(RECORDS),
    "indented": json.dumps(RECORDS, indent=2),
    "a row a line": "[\n" + JSONL.replace("}\n{", "},\n{") + "]\n",
    "brackets beside rows": "[" + JSONL.strip().replace("\n", ",\n") + "]",
    "commas first": "[\n" + JSONL.replace("}\n{", "}\n,{") + "]",
    "a last comma": "[\n" + JSONL.replace("}\n", "},\n") + "]",
}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "-piped"])
@pytest.mark.parametrize("content", ARRAYS.values(), ids=ARRAYS)
def test_a_json_array_is_read_however_it_is_laid_out(rows_of, name, content):
    assert pairs(rows_of(name, content, id_column="id")) == ROWS


def test_a_json_array_may_be_longer_than_any_line(rows_of):
    texts = [f"{n} " + "é" * 9000 for n in range(1000)]
    assert [row.text for row in rows_of("a.json", json.dumps(texts, ensure_ascii=False))] == texts


def test_a_bad_element_keeps_its_line_and_spoils_no_other(rows_of):
    rows = rows_of("a.json", '[\n{"text": "a"},\n\n7,\n{"text":\n"z"}]')
    assert pairs(rows) == [(1, "a"), (4, "bad_row"), (3, "z")]


@pytest.mark.parametrize("first", ["[INFO] a", "[ ] buy milk", "{name} is late,"])
def test_lines_that_begin_with_a_bracket_are_still_text(rows_of, first):
    assert pairs(rows_of("a.log", f"{first}\n[2] b\n")) == [(1, first), (2, "[2] b")]


def test_a_bad_table_row_keeps_its_line_and_spoils_no_other(rows_of):
    table = 'id,text\n1,"two\nlines"\n2,"never closed\n3,fine\n4,one,too many\n5,\n6\n,no id\n7,"fine"\n'
    assert pairs(rows_of("a.csv", table, id_column="id")) == [
        ("1", "two\nlines"),
        (4, "bad_row"),
        ("3", "fine"),
        (6, "bad_row"),
        (7, "empty_input"),
        (8, "bad_row"),
        (9, "bad_row"),
        ("7", "fine"),
    ]


def test_a_bad_json_line_keeps_its_line_and_spoils_no_other(rows_of):
    lines = ['{"text": "a"}', '{"text": "cut', "[1]", '{"body": "b"}', '{"text": [[9906]]}', "[" * 9999]
    found = pairs(rows_of("a.jsonl", "\n".join([*lines, '{"text": "z"}'])))
    assert found == [(1, "a"), *((line, "bad_row") for line in range(2, 7)), (7, "z")]


def test_a_bad_line_among_json_strings_is_reported_as_it_was(rows_of):
    _, bad = rows_of("a.jsonl", '"a"\n[1]\n', template="Say {text}")
    assert (bad.text, bad.error.code) == ("[1]", "bad_row")


def test_a_tsv_need_not_quote(rows_of):
    rows = rows_of("a.tsv", 'id\ttext\n1\t"No," he said\n2\t"unclosed\n3\t5" nails\n')
    assert [row.text for row in rows] == ['"No," he said', '"unclosed', '5" nails']


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id\ttext\n1\t"Mind the gap\n2\tplain\n3\the said"\n', ['"Mind the gap', "plain", 'he said"']),
        ('id|text\n1|"Mind the gap\n2|he said"\n', ['"Mind the gap', 'he said"']),
        ('text\n"Mind the gap\nhe said"\n', ['"Mind the gap', 'he said"']),
        ('id\ttext\tnote\n1\t"Mind\tthe gap"\n', ['"Mind']),
        ('id\ttext\n1\t"Hello"\n2\t"No," he said\n', ['"Hello"', '"No," he said']),
        ('id\ttext\n1\t"Hello"\n2\t5" nails\n', ['"Hello"', '5" nails']),
        ('id\ttext\tnote\n1\t"Mind the gap\n2\the said"\n', ['"Mind the gap', 'he said"']),
        ("id\ttext\n" + "1\tplain\n" * 999 + '2\t"a\n3\tb"\n', ["plain"] * 999 + ['"a', 'b"']),
    ],
    ids=["rows", "pipes", "one column", "cells", "both kinds", "an inch mark", "short rows", "far down"],
)
def test_quotes_that_may_be_text_need_a_flag(rows_of, content, texts):
    with pytest.raises(JobError, match=r"line [\d,]+ .*--quotes.*--no-quotes"):
        rows_of("a.tsv", content)
    assert [row.text for row in rows_of("a.tsv", content, quotes=False)] == texts


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('id\ttext\n1\t"a\n2\tb"\n', {"quotes": True}),
        ('"id"\t"text"\n1\t"a\n2\tb"\n', {}),
        ('id\ttext\n1\t"a\n2\tb"\n3\t"two\nlines"\n', {}),
        ('id,text\n1,"a\n2\tb"\n', {}),
    ],
    ids=["the flag", "the header", "another cell", "CSV"],
)
def test_a_cell_may_hold_a_row_once_quotes_are_known_to_wrap(rows_of, content, options):
    assert rows_of("a.tsv", content, **options)[0].text == "a\n2\tb"


def test_stray_bytes_fail_only_their_row_if_the_encoding_is_named(rows_of):
    content = "café\n".encode() + b"br\xffken\n" + "crème\n".encode()
    rows = rows_of("a.txt", content, encoding="utf-8")
    assert pairs(rows) == [(1, "café"), (2, "bad_encoding"), (3, "crème")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "half \\ud83d"}'),
        ("a.txt", "half \ud83d\n".encode("utf-8", "surrogatepass")),
        ("a.txt", "half \ud83d\n".encode("utf-16", "surrogatepass")),
    ],
)
def test_half_a_surrogate_pair_becomes_the_replacement_character(rows_of, name, content):
    assert pairs(rows_of(name, content)) == [(1, "half \ufffd")]


def test_an_enormous_line_is_one_bad_row(rows_of):
    rows = rows_of("a.txt", "first\n" + "x" * 20_000_000 + "\nlast\n")
    assert pairs(rows) == [(1, "first"), (2, "request_too_large"), (3, "last")]


def test_ids_stay_as_typed(rows_of):
    ids = ['"007"', "7", "1.10", "123456789012345678901234567890"]
    rows = rows_of("a.jsonl", "".join(f'{{"id": {id}, "text": "a"}}\n' for id in ids), id_column="id")
    assert [row.id for row in rows] == ["007", 7, "1.10", "123456789012345678901234567890"]


def test_a_null_in_parquet_is_a_bad_row(rows_of):
    rows = rows_of("a.parquet", parquet_of(id=[7, 8, None, 9], text=["a", None, "c", "d"]), id_column="id")
    assert pairs(rows) == [(7, "a"), (2, "empty_input"), (3, "bad_row"), (9, "d")]


@given(
    st.lists(st.text('ab ,;\t|"\né\u2028', min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(rows_of, texts, delimiter, quoting):
    expected = [(f"0{number}", text) for number, text in enumerate(texts)]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
        [("id", "text"), *expected]
    )
    quotes = None if delimiter in ",;" else True
    assert pairs(rows_of("a.csv", file.getvalue(), id_column="id", quotes=quotes)) == expected
