"""OpenAI's Batch API, through OpenAI's own client."""

import gzip
import json
import shutil
import time

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from busload.producers.gateway.batches.tenant_folder import TenantFolder
from tests.producers.jobs.files import computed
from tests.support.cheap import answer_of, script, vector_of
from tests.support.gateway import error_of, start_gateway
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

EMBEDDINGS = "/v1/embeddings"


@pytest.fixture(scope="module")
def stack(shared_stack):
    workers = [
        shared_stack.cheap(wait=False, env={"CHEAP_RECORD": "1"}),
        shared_stack.cheap("generate", "talker", wait=False),
    ]
    for worker in workers:
        shared_stack.ready(worker)
    return shared_stack


@pytest.fixture(scope="module")
def gateway(stack):
    return start_gateway(stack)


@pytest.fixture
def api(gateway):
    return gateway.openai


def line(custom_id, url=EMBEDDINGS, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def lines_for(texts):
    return [line(f"row-{n}", input=text, model="cheap") for n, text in enumerate(texts)]


def create(api, lines, endpoint=EMBEDDINGS, **options):
    content = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = api.files.create(file=("in.jsonl", content), purpose="batch")
    return api.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


def ended(api, batch):
    ends = "completed", "failed", "cancelled", "expired"
    return wait_until(lambda: (now := api.batches.retrieve(batch.id)).status in ends and now, 120)


def under_way(api, batch):
    wait_until(lambda: api.batches.retrieve(batch.id).request_counts.completed)


def lines_of(api, file_id):
    return [json.loads(line) for line in api.files.content(file_id).content.splitlines()]


def vectors_of(api, batch):
    return [row["response"]["body"]["data"][0]["embedding"] for row in lines_of(api, batch.output_file_id)]


def test_a_file_is_kept_listed_read_and_deleted_and_its_name_is_only_a_label(stack, api):
    content = bytes(range(256)) * 80_000  # over the limit on any other body
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = api.files.create(file=("../../escape.jsonl", content), purpose="batch", expires_after=expiry)
    assert (file.bytes, file.expires_at - file.created_at) == (len(content), 3600)
    assert not list(stack.folder.rglob("escape*"))
    assert api.files.retrieve(file.id) == file
    assert api.files.content(file.id).content == content

    later = [api.files.create(file=b"{}", purpose="batch").id for _ in range(2)]
    assert [listed.id for listed in api.files.list(limit=1)][:3] == [*reversed(later), file.id]
    assert [listed.id for listed in api.files.list(order="asc", after=file.id)] == later
    assert file not in api.files.list(purpose="batch_output")
    assert api.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        api.files.content(file.id)
    assert not (stack.folder / "data/files" / file.id).exists()


def test_bad_calls_get_openai_errors_and_leave_no_file(stack, gateway):
    http, upload = gateway.http, {"file": b"{}"}
    gateway.openai.files.create(file=b"{}", purpose="batch")
    before = set((stack.folder / "data/files").iterdir())
    assert (
        error_of(http.post("/v1/files", files=upload, data={"purpose": "vision"}), 400)["param"] == "purpose"
    )
    assert error_of(http.post("/v1/files", files={"purpose": (None, "batch")}), 400)["param"] == "file"
    error_of(
        http.post("/v1/files", files=upload, data={"purpose": "batch", "expires_after[seconds]": 1}), 400
    )
    error_of(http.post("/v1/files", json={}), 400)
    for content in b"nonsense", b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\ncut sho':
        form = {"content-type": "multipart/form-data; boundary=b"}
        error_of(http.post("/v1/files", content=content, headers=form), 400)
    assert set((stack.folder / "data/files").iterdir()) == before

    error_of(http.get("/v1/files/%2e%2e/content"), 404)
    error_of(http.post("/v1/batches/nothing/cancel"), 404)
    error_of(http.post("/v1/batches", json={"input_file_id": "../files", "endpoint": EMBEDDINGS}), 404)
    assert (
        error_of(http.post("/v1/batches", json={"input_file_id": "a", "endpoint": "/"}), 400)["param"]
        == "endpoint"
    )


def test_a_data_dir_that_cannot_be_used_is_named_in_the_error(stack, gateway):
    folder = stack.folder / "data/files" / f"file-{'0' * 32}"
    (folder / "record.json").mkdir(parents=True)
    reply = gateway.http.get(f"/v1/files/{folder.name}")
    shutil.rmtree(folder)
    assert "cannot use its --data-dir" in error_of(reply, 503)["message"]


def test_each_line_is_answered_or_is_in_the_error_file(api):
    lines = [
        line("two", input=["kettle", "half \ud83d"]),
        "not json",
        line("empty", input=["kettle", ""]),
        line("two", input="again"),
        line("ids", input=[[9906, 1917]]),
        line("model", input="a", model="nobody"),
        line("url", url="/v1/completions", prompt="a"),
        line("pinned", input="a", fingerprint="another"),
        line("last", input="spoon", model="cheap"),
    ]
    batch = ended(api, create(api, ("\ufeff" + "\r\n".join(lines)).encode(), metadata={"night": "one"}))
    assert (batch.status, batch.metadata, batch.usage.input_tokens) == ("completed", {"night": "one"}, 4)
    assert batch.request_counts.model_dump() == {"total": 9, "completed": 2, "failed": 7}

    first, last = lines_of(api, batch.output_file_id)
    assert (first["custom_id"], first["error"], last["custom_id"]) == ("two", None, "last")
    reply = openai.types.CreateEmbeddingResponse.model_validate(first["response"]["body"])
    assert [item.embedding for item in reply.data] == [
        vector_of(t).tolist() for t in ("kettle", "half \ufffd")
    ]
    errors = lines_of(api, batch.error_file_id)
    assert [
        (e["custom_id"], e["error"]["line"], e["error"]["code"], e["response"]["status_code"]) for e in errors
    ] == [
        (None, 2, "invalid_json_line", 400),
        ("empty", 3, "empty_input", 400),
        ("two", 4, "duplicate_custom_id", 400),
        ("ids", 5, "invalid_request", 400),
        ("model", 6, "model_not_found", 404),
        ("url", 7, "invalid_url", 400),
        ("pinned", 8, "fingerprint_mismatch", 409),
    ]
    with pytest.raises(openai.ConflictError):
        api.batches.cancel(batch.id)


def test_chats_and_completions_run_and_batches_are_listed_newest_first(api):
    chat, text = "/v1/chat/completions", "/v1/completions"
    first = create(api, [line("a", chat, messages=[{"role": "user", "content": "hi"}])], chat)
    second = create(api, [line("b", text, prompt="hi", max_tokens=2)], text)
    (answer,), (completion,) = (lines_of(api, ended(api, batch).output_file_id) for batch in (first, second))
    assert answer["response"]["body"]["choices"][0]["message"]["content"] == answer_of("hi", 8)
    assert completion["response"]["body"]["choices"][0]["text"] == answer_of("hi", 2)
    assert ended(api, first).error_file_id is None
    assert [batch.id for batch in api.batches.list(limit=1)][:2] == [second.id, first.id]


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "empty_file"),
        (b"id,text\n1,a\n", "invalid_json_line"),
        (gzip.compress(b"{}"), "invalid_file"),
        (b"\x16\0\0\0\x02text\0\xff\xff", "invalid_file"),
    ],
    ids=["empty", "csv", "gzip", "binary that begins like UTF-32"],
)
def test_a_file_without_requests_fails_its_batch(api, content, code):
    batch = ended(api, create(api, content))
    assert (batch.status, batch.errors.data[0].code, batch.output_file_id) == ("failed", code, None)


def test_a_batchs_error_gives_no_advice_about_a_file_jobs_flags(api):
    (error,) = ended(api, create(api, b"\x28\xb5\x2f\xfd")).errors.data
    assert error.message == "the file must be JSON Lines in UTF-8: it is compressed with zstd"


def test_a_batch_may_have_more_than_fifty_thousand_inputs(api):
    lines = [
        line(f"{n}", input=[f"{n}-{m}" for m in range(1000)], encoding_format="base64") for n in range(51)
    ]
    batch = ended(api, create(api, lines))
    assert sum(len(row["response"]["body"]["data"]) for row in lines_of(api, batch.output_file_id)) == 51_000


def test_a_cancelled_batch_keeps_what_was_done_and_lists_the_rest(stack, api):
    texts = [*(f"c{n}" for n in range(500)), "!gate cancel", "after"]
    batch = create(api, lines_for(texts))
    under_way(api, batch)
    assert api.batches.cancel(batch.id).status == "cancelling"
    batch = ended(api, batch)
    stack.open_gate("cancel")
    done, rest = lines_of(api, batch.output_file_id), lines_of(api, batch.error_file_id)
    assert batch.status == "cancelled" and batch.request_counts.completed == len(done)
    assert [row["custom_id"] for row in done + rest] == [f"row-{n}" for n in range(502)]
    assert {row["error"]["code"] for row in rest} == {"batch_cancelled"}


def test_a_batch_survives_its_gateway_and_no_two_gateways_run_it(stack):
    folder = stack.folder / "pair"
    first = start_gateway(stack, data_dir=folder)
    texts = [*(f"k{n}" for n in range(500)), "!gate kill", *(f"l{n}" for n in range(1500))]
    batch = create(first.openai, lines_for(texts))
    under_way(first.openai, batch)
    second = start_gateway(stack, data_dir=folder)
    api = second.openai
    api.files.delete(batch.input_file_id)
    ended(api, create(api, b""))  # creating one makes the second look at them all
    assert batch.id in first.log and batch.id not in second.log

    first.kill()
    second.wait_for(lambda: batch.id in second.log)
    assert second.stop() == 0
    stack.open_gate("kill")
    api = start_gateway(stack, data_dir=folder).openai
    batch = ended(api, batch)
    assert batch.request_counts.model_dump() == {"total": 2001, "completed": 2001, "failed": 0}
    assert vectors_of(api, batch) == [vector_of(text).tolist() for text in texts]
    assert computed(stack).count("k0") == 1


def test_a_resumed_batch_that_cannot_open_its_input_fails_and_keeps_what_was_done(stack):
    folder = stack.folder / "lost"
    gateway = start_gateway(stack, data_dir=folder)
    batch = create(gateway.openai, lines_for([*(f"m{n}" for n in range(500)), "!gate lost"]))
    under_way(gateway.openai, batch)
    gateway.stop()
    stack.open_gate("lost")
    (folder / "batches" / batch.id / "input").unlink()

    api = start_gateway(stack, data_dir=folder).openai
    batch = ended(api, batch)
    (error,) = batch.errors.data
    assert (batch.status, error.code) == ("failed", "invalid_file")
    assert error.message == "the batch cannot reopen its input: it cannot be read: No such file or directory"
    assert len(lines_of(api, batch.output_file_id)) == batch.request_counts.completed > 0


def test_what_is_overdue_expires(stack):
    folder = stack.folder / "old"
    gateway = start_gateway(stack, data_dir=folder)
    batch = create(gateway.openai, lines_for([*(f"e{n}" for n in range(500)), "!gate expire"]))
    under_way(gateway.openai, batch)
    gateway.stop()
    stack.open_gate("expire")
    data = TenantFolder(folder)
    for store, record_id in (data.batches, batch.id), (data.files, batch.input_file_id):
        store.put(store.get(record_id).model_copy(update={"expires_at": int(time.time()) - 1}))

    api = start_gateway(stack, data_dir=folder).openai
    batch = ended(api, batch)
    assert batch.status == "expired"
    assert lines_of(api, batch.error_file_id)[-1]["error"]["code"] == "batch_expired"
    with pytest.raises(openai.NotFoundError):
        api.files.retrieve(batch.input_file_id)
    wait_until(lambda: not (folder / "files" / batch.input_file_id).exists())


def test_lines_of_chats_and_of_responses_take_tools_and_formats(api):
    asked = script({"reasoning": "Hm."}, "Wait.", {"tool_calls": [[0, "call_a", "boil", "{}"]]})
    boil, json_object = {"name": "boil"}, {"type": "json_object"}
    chat = {"tools": [{"type": "function", "function": boil}], "response_format": json_object}
    response = {"tools": [{"type": "function", **boil}], "text": {"format": json_object}}
    chats = [
        line(text, "/v1/chat/completions", messages=[{"role": "user", "content": text}], **chat)
        for text in (asked, "!echo")
    ]
    responses = [
        line(text, "/v1/responses", input=text, **response) for text in (asked, "!echo", "word " * 600)
    ]
    responses.append(line("later", "/v1/responses", input="a", previous_response_id="resp_1"))
    unenforceable = {"type": "json_schema", "name": "a", "schema": {"not": {}}}
    responses.append(line("never", "/v1/responses", input="a", text={"format": unenforceable}))
    batches = [create(api, chats, "/v1/chat/completions"), create(api, responses, "/v1/responses")]
    chats, responses = (ended(api, batch) for batch in batches)

    def bodies(file_id):
        return [row["response"]["body"] for row in lines_of(api, file_id)]

    called, chat_echo = (ChatCompletion(**body).choices[0] for body in bodies(chats.output_file_id))
    assert (called.finish_reason, called.message.tool_calls[0].function.name) == ("tool_calls", "boil")
    called, response_echo = (Response(**body) for body in bodies(responses.output_file_id))
    assert [item.type for item in called.output] == ["reasoning", "message", "function_call"]
    assert (called.model, called.usage.output_tokens, called.store) == ("talker", 3, False)
    assert json.loads(response_echo.output_text) == json.loads(chat_echo.message.content)
    assert chat.items() <= json.loads(response_echo.output_text).items()
    assert [body["error"]["param"] for body in bodies(responses.error_file_id)] == [
        "input",
        "previous_response_id",
        "text.format",
    ]
