"""`busload usage` and `busload request`, on requests that are driven through the scripts."""

import csv
import io
import json
import re
from datetime import UTC, date, datetime, timedelta

import pytest

from busload.store import keys, scripts
from busload.store.claims import Update
from busload.store.history import Work
from busload.wire.results import Timing, Usage
from tests.support.line import line_on


def serve(line, tenant, request_id, tokens=0, error=None):
    stored_id = request_id if tenant == "default" else f"@{tenant}:{request_id}"
    line.ids = iter([stored_id])
    line.admit(1, "a secret", tenant=tenant)
    [claim] = line.claim([1, 0, 0, 0]).claims
    work = Work(Usage(tokens, 0, tokens, 0), Timing(1234.5, 6, 7), error)
    state = "failed" if error else "succeeded"
    line.lease.settle([Update(claim, state=state, result=b"a secret", work=work)])
    line.connection.run(scripts.RELEASE, [{"id": stored_id}])


@pytest.fixture
def line(busload, shared_stack):
    with line_on(shared_stack) as line:
        yield line


def test_usage_is_the_same_as_json_csv_and_a_table_and_keeps_to_its_filters(busload, line, shared_stack):
    old = datetime.now(UTC).date() - timedelta(30)
    index = f"{keys.USAGE}{(old - date(1970, 1, 1)).days}"
    shared_stack.redis.client.sadd(index, "search")
    shared_stack.redis.client.hset(f"{index}:search", f"expired:{line.queue}", 2)
    serve(line, "search", "a", tokens=1500)
    serve(line, "default", "a", tokens=7, error="model_error")

    def found(flags=""):
        rows = json.loads(busload(f"usage --json {flags}"))
        return sorted((row["tenant"], row["requests"], row["prompt_tokens"]) for row in rows)

    assert found() == [("default", 1, 7), ("search", 1, 1500), ("search", 2, 0)]
    assert found("--tenant default") == [("default", 1, 7)]
    assert found(f"--since {old} --until {old}") == [("search", 2, 0)]
    assert found(f"--tenant search --since {old + timedelta(1)}") == [("search", 1, 1500)]
    assert found(f"--until {old - timedelta(1)}") == found("--since 9999-12-31") == []

    rows = json.loads(busload("usage --json"))
    assert (rows[0]["day"], rows[0]["model"], rows[0]["completion_tokens"]) == (str(old), "cheap", 0)
    as_text = [{name: str(value) for name, value in row.items()} for row in rows]
    assert list(csv.DictReader(io.StringIO(busload("usage --csv")))) == as_text
    assert busload("usage").splitlines()[-1].split() == ["total", "4", "1", "0", "2", "1,507", "0", "0"]


def test_a_models_name_is_neither_run_nor_garbled_by_a_spreadsheet(busload, shared_stack):
    with line_on(shared_stack, '=SUM(1,"é")') as line:
        serve(line, "search", "a")
    printed = busload("usage --csv")
    [row] = csv.DictReader(io.StringIO(printed))
    assert (printed[0], row["model"]) == ("\ufeff", '\'=SUM(1,"é")')


def test_a_request_is_found_whoever_sent_it_after_its_result_was_dropped(busload, line):
    serve(line, "search", "only", tokens=3, error="odd\x1b[2J")
    for spelling in ("only", "@search:only", "resp_only", "only --tenant search"):
        printed = busload(f"request {spelling}")
        facts = dict(re.split(r"  +", row) for row in printed.splitlines())
        assert (facts["id"], facts["tenant"], facts["model"]) == ("only", "search", "cheap (embed)")
        assert (facts["attempts"], facts["queue"], facts["compute"]) == ("1", "1,234.5 ms", "6.0 ms")
        assert (facts["status"], facts["error"]) == ("failed", r"'odd\x1b[2J'")
        assert "secret" not in printed
    assert "no request of default has" in busload("request only --tenant default", status=1)


def test_an_id_that_two_tenants_use_needs_the_tenant(busload, line):
    serve(line, "search", "both", tokens=1)
    serve(line, "default", "both", tokens=2)
    assert "default, search each have that id" in busload("request both", status=1)
    for tenant, tokens in (("search", 1), ("default", 2)):
        assert json.loads(busload(f"request both --tenant {tenant} --json"))["prompt_tokens"] == tokens


def test_a_waiting_request_has_no_worker_and_no_end(busload, line):
    [waiting] = line.admit(1)
    history = json.loads(busload(f"request {waiting} --json"))
    assert [history[name] for name in ("status", "attempts", "worker", "ended")] == ["queued", 0, None, None]
    assert "total" not in busload(f"request {waiting}")


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("usage --json --csv", "not both"),
        ("usage --since 2026-02-02 --until 2026-02-01", "is after"),
        ("usage --tenant a:b", "cannot name a tenant"),
        ("request nobody", "no request has the id 'nobody'"),
        ("request \udcff", "no request has the id"),
    ],
)
def test_a_mistake_gets_one_line(busload, command, complaint):
    assert re.fullmatch(f"busload: .*{complaint}.*\n", busload(command, status=1))
