"""Jobs that label rows or extract fields from them."""

import csv
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from busload import JobError, classify_file, generate_file
from tests.producers.jobs.files import beside, json_lines, parquet_of, rows_done, write_texts, write_tree

PROBABILITY = 0.75
INSTRUCTION = "You label texts. Reply with only the label: billing, bug or other."
SCHEMA = {
    "type": "object",
    "properties": {
        "stars": {"type": "integer"},
        "price": {"type": ["number", "null"]},
        "happy": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["stars"],
}


def start_parrot(stack, name, **variables):
    variables |= {"BUSLOAD_GENERATE": name, "BUSLOAD_METRICS_PORT": "0"}
    return stack.spawn([sys.executable, "-m", "tests.producers.jobs.parrot"], variables)


@pytest.fixture(scope="module")
def stack(shared_stack):
    workers = [
        start_parrot(shared_stack, "parrot"),
        start_parrot(
            shared_stack,
            "fussy",
            PARROT_REFUSES="system logprobs chat_template_kwargs",
            PARROT_LACKS_CHOICES="1",
        ),
        shared_stack.cheap("classify", wait=False),
    ]
    for worker in workers:
        shared_stack.ready(worker)
    return shared_stack


@pytest.fixture
def generate(stack):
    return lambda *paths, model="parrot", **options: generate_file(
        *paths, model=model, url=stack.url, **options
    )


def last_body(stack):
    return json_lines(stack.folder / "bodies.jsonl")[-1]


def table_in(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def failures(summary):
    return [(row["id"], row["error"]["code"]) for row in json_lines(summary.errors)]


def test_the_command_labels_a_table_and_keeps_its_columns(stack, tmp_path):
    source, output = tmp_path / "tickets.csv", tmp_path / "labelled.csv"
    source.write_text("ID;Subject Line;body\n007;=1+1 {body};bug\n008;Café;maybe\n009;;!cut\n", "cp1252")
    (template := tmp_path / "template.txt").write_text("{subject line} {{x}}\r\n{BODY}\r\n", "utf-16")
    flags = "--template", f"@{template}", "--choices", "billing, bug,other", "--keep", "id,subject_line"
    flags += "--encoding", "cp1252"
    assert stack.run("generate", source, "-o", output, "--model", "parrot", *flags).returncode == 3
    assert table_in(output) == [
        ["id", "Subject Line", "label", "probability"],
        ["007", "'=1+1 {body}", "bug", str(PROBABILITY)],
    ]
    off_form, cut = json_lines(beside(output, "errors.jsonl"))
    assert (off_form["id"], off_form["Subject Line"], off_form["error"]["code"]) == (
        "008",
        "Café",
        "bad_answer",
    )
    assert cut["error"]["code"] == "answer_cut" and "--max-tokens" in cut["error"]["message"]
    (body,) = [body for body in json_lines(stack.folder / "bodies.jsonl") if "=1+1" in str(body)]
    assert [message["content"] for message in body["messages"]] == [INSTRUCTION, "=1+1 {body} {x}\nbug"]
    assert body["structured_outputs"] == {"choice": ["billing", "bug", "other", "Billing", "Bug", "Other"]}
    assert (body["temperature"], body["chat_template_kwargs"]) == (0, {"enable_thinking": False})


def test_a_model_without_a_system_role_logprobs_or_choices_labels_all_the_same(stack, generate, tmp_path):
    source = write_texts(tmp_path / "in.jsonl", ["Bug"])
    generate(source, tmp_path / "out.jsonl", choices="billing,bug,other", model="fussy")
    assert json_lines(tmp_path / "out.jsonl") == [{"id": 1, "label": "bug", "probability": None}]
    assert last_body(stack)["messages"] == [{"role": "user", "content": f"{INSTRUCTION}\n\nBug"}]
    assert "Bug" in last_body(stack)["structured_outputs"]["json"]["enum"]


def test_a_schemas_fields_are_typed_columns_in_every_format(stack, generate, tmp_path):
    full = {"stars": 5, "price": 3, "happy": True, "tags": ["é", "=b"]}
    bad = ['{"stars": "5"}', '{"happy": true}', '{"stars": 99999999999999999999}', '{"stars', "!cut"]
    source = write_texts(tmp_path / "in.jsonl", [json.dumps(full), '{"stars": -1}', *bad])
    (schema := tmp_path / "facts.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    for suffix in "jsonl", "csv", "parquet":
        summary = generate(source, tmp_path / f"out.{suffix}", schema=schema)
        assert failures(summary) == [*((n, "bad_answer") for n in range(3, 7)), (7, "answer_cut")]
    expected = [{"id": 1, **full}, {"id": 2, "stars": -1, "price": None, "happy": None, "tags": None}]
    assert json_lines(tmp_path / "out.jsonl") == expected
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.to_pylist() == expected
    assert table.schema.types == [pa.int64(), pa.int64(), pa.float64(), pa.bool_(), pa.list_(pa.string())]
    assert table_in(tmp_path / "out.csv")[1:] == [
        ["1", "5", "3.0", "true", '["é","=b"]'],
        ["2", "-1", "", "", ""],
    ]
    body = last_body(stack)
    assert json.dumps(SCHEMA) in body["messages"][0]["content"]
    assert body["response_format"]["json_schema"]["schema"] == SCHEMA | {"additionalProperties": False}


CHAT = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "hello"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", json.dumps({"source": "web", "Messages": CHAT}).encode()),
        ("in.parquet", parquet_of(source=["web"], messages=[CHAT])),
        ("in.parquet", parquet_of(source=["web"], messages=[json.dumps(CHAT)])),
        ("in.csv", 'source,messages\nweb,"{}"\n'.format(json.dumps(CHAT).replace('"', '""')).encode()),
    ],
    ids=["jsonl", "parquet", "parquet strings", "csv"],
)
def test_a_row_of_messages_is_answered_as_a_chat(stack, generate, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    generate(tmp_path / name, tmp_path / "out.jsonl", system="Be brief.", keep="source")
    assert json_lines(tmp_path / "out.jsonl") == [{"id": 1, "source": "web", "text": "hello"}]
    assert last_body(stack)["messages"] == [{"role": "system", "content": "Be brief.\n\nBe kind."}, CHAT[1]]


def test_chats_and_texts_can_mix_and_a_bad_chat_fails_alone(generate, tmp_path):
    wrong = [{"role": "robot", "content": "beep"}]
    rows = [
        {"text": "a"},
        {"messages": wrong},
        {"messages": CHAT},
        {"messages": []},
        {"messages": [CHAT[1], 7]},
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    summary = generate(source, tmp_path / "out.jsonl", system="Be brief.")
    assert json_lines(tmp_path / "out.jsonl") == [{"id": 1, "text": "a"}, {"id": 3, "text": "hello"}]
    assert failures(summary) == [(2, "invalid_request"), (4, "bad_row"), (5, "invalid_request")]
    assert json_lines(summary.errors)[0]["messages"] == wrong


def test_a_folder_is_labelled_or_classified_as_a_file_is(stack, generate, tmp_path):
    shards = {
        "0.csv": "id,Subject,body,paid\n1,=Refund,a,007\n",
        "1.jsonl": '{"paid": 1.5, "ID": "x", "subject": "Crash", "Body": "b"}',
        "2.parquet": parquet_of(id=[3], subject=["Late"], body=["a"], paid=[None]),
    }
    output = write_tree(tmp_path / "shards", shards) / "out.csv"
    generate(output.parent, output, template="{subject}\n{body}", choices="a,b", keep="id,subject,paid")
    assert [row[:4] for row in table_in(output)] == [
        ["id", "Subject", "paid", "label"],
        ["1", "'=Refund", "007", "a"],
        ["x", "Crash", "1.5", "b"],
        ["3", "Late", "", "a"],
    ]
    documents = write_tree(tmp_path / "documents", {"b.md": "late bus", "a/c.txt": "lost\numbrella"})
    classify_file(documents, tmp_path / "out.jsonl", url=stack.url)
    assert [row["id"] for row in json_lines(tmp_path / "out.jsonl")] == ["a/c.txt", "b.md"]


def test_a_classifier_runs_over_a_file(stack, tmp_path):
    (source := tmp_path / "in.csv").write_text("n,a,b\n1,a bus,kettle\n2,!raise,x\n")
    flags = "--template", "{a} {b}", "--keep", "n"
    assert stack.run("classify", source, "-o", tmp_path / "out.csv", *flags).returncode == 3
    assert table_in(tmp_path / "out.csv") == [
        ["id", "n", "label", "score", "truncated"],
        ["1", "1", "kettle", "6.0", "false"],
    ]
    classify_file(source, tmp_path / "top.parquet", column="a", top_n=2, url=stack.url)
    ranking = [{"label": "bus", "score": 3}, {"label": "a", "score": 1}]
    assert pq.read_table(tmp_path / "top.parquet").to_pylist() == [
        {"id": 1, **ranking[0], "labels": ranking, "truncated": False}
    ]
    again = {"column": "a", "top_n": 2, "reuse": tmp_path / "top.parquet"}
    assert classify_file(source, tmp_path / "again.jsonl", url=stack.url, **again).reused == 1


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"template": "{title}"}, r"no 'title' column \(found: 'id', 'text', 'Label', 'key'\)"),
        ({"template": "{text.__class__}"}, "no 'text.__class__' column"),
        ({"template": "Just words"}, "names no column"),
        ({"template": "@nowhere.txt"}, "--template: nowhere.txt"),
        ({"template": "{text}", "column": "text"}, "drop --column"),
        ({"keep": "title"}, "no 'title' column.*--keep"),
        ({"keep": "text"}, "two columns named 'text'"),
        ({"keep": "label", "choices": "a,b"}, "two columns named 'label'"),
        ({"keep": "id", "id_column": "key"}, "clash with the id"),
        ({"choices": "a,a"}, "two or more"),
        ({"choices": "a,,b"}, "not empty"),
        ({"choices": "a,b", "schema": SCHEMA}, "not both"),
        ({"schema": {"properties": {"ID": {"type": "string"}}}}, "two columns named 'ID'"),
        ({"schema": {"type": "array"}}, "must describe an object"),
        ({"schema": "{nope"}, "not JSON"),
    ],
)
def test_a_job_with_wrong_columns_is_refused_before_it_reaches_redis(tmp_path, options, refusal):
    (source := tmp_path / "in.csv").write_text("id,text,Label,key\n1,a,b,c\n")
    with pytest.raises(JobError, match=refusal):
        generate_file(source, tmp_path / "out.csv", url="redis://127.0.0.1:1/0", **options)
    assert list(tmp_path.iterdir()) == [source]


def test_answers_are_reused_if_their_text_and_options_are_the_same(stack, generate, tmp_path):
    old, choices = tmp_path / "old.csv", ["=a", "b", "c"]
    generate(write_texts(tmp_path / "in.jsonl", ["=a", "!cut", "b"]), old, choices=choices)
    old.write_text("sorted and saved again by a spreadsheet")
    source, output = write_texts(tmp_path / "in.jsonl", ["b", "=a", "c"]), tmp_path / "new.jsonl"
    again = {"reuse": old, "overwrite": True}
    assert generate(source, output, choices=choices, max_tokens=99, **again).reused == 2
    assert last_body(stack)["messages"][-1]["content"] == "c"
    assert [(row["label"], row["probability"]) for row in json_lines(output)] == [
        (label, PROBABILITY) for label in ("b", "=a", "c")
    ]
    for other in {"choices": [*choices, "d"]}, {"system": "Hm."}, {"max_tokens": 1}, {"template": "\n{text}"}:
        assert generate(source, output, **{"choices": choices} | other, **again).reused == 0
    with pytest.raises(JobError, match="is from `busload generate`"):
        classify_file(source, output, url=stack.url, **again)


@pytest.mark.slow
def test_a_killed_job_resumes_once_and_only_on_the_same_terms(stack, generate, tmp_path):
    texts = [f"row {n}\n{'ab'[n % 2]}" for n in range(40)]
    texts[20] = "!gate a"
    source = tmp_path / "in.parquet"
    source.write_bytes(parquet_of(text=texts, n=pa.array(range(40), pa.int8()), other=texts))
    terms = {"template": "{text}", "choices": "a,b", "keep": "n", "model": "parrot"}
    outputs = [tmp_path / "out.csv", tmp_path / "out.parquet"]
    jobs = [stack.start("generate", source, output=output, **terms) for output in outputs]
    for job, output in zip(jobs, outputs, strict=True):
        job.wait_for(lambda output=output: rows_done(output) == 20)
        job.kill()
        for path in beside(output, "partial").iterdir():
            if path.name != "checkpoint.json":
                path.write_bytes(path.read_bytes() + b"half a row that was never committed")
    stack.open_gate("a")
    for change, refusal in [
        ({"template": "{other}"}, "the template"),
        ({"keep": "n,other"}, "kept columns"),
        ({"choices": "b,a"}, "options"),
        ({"choices": None, "schema": SCHEMA}, "options"),
    ]:
        with pytest.raises(JobError, match=f"{refusal} has changed"):
            generate(source, outputs[0], **terms | change)

    assert [generate(source, output, **terms).resumed for output in outputs] == [20, 20]
    expected = [[n + 1, n, "ab"[n % 2], PROBABILITY] for n in range(40)]
    assert table_in(outputs[0])[1:] == [list(map(str, row)) for row in expected]
    table = pq.read_table(outputs[1])
    assert [list(row.values()) for row in table.to_pylist()] == expected and table["n"].type == pa.int8()
    assert generate(source, tmp_path / "again.jsonl", reuse=outputs[1], **terms).reused == 40


def test_a_schema_of_draft_4_with_a_vendors_keywords_labels_rows(generate, tmp_path):
    stars = {"id": "#stars", "type": "integer", "enumDescriptions": []}
    schema = {"id": "facts.json", "properties": {"stars": {"$ref": "#stars"}}, "definitions": {"a": stars}}
    generate(write_texts(tmp_path / "in.jsonl", ['{"stars": 5}']), tmp_path / "out.jsonl", schema=schema)
    assert json_lines(tmp_path / "out.jsonl") == [{"id": 1, "stars": 5}]


def test_a_schema_that_cannot_be_enforced_stops_the_job_before_its_first_row(generate, tmp_path):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(JobError, match="'uniqueItems' at #/properties/tags"):
        generate(write_texts(tmp_path / "in.jsonl", ["a"]), tmp_path / "out.csv", schema=schema)
