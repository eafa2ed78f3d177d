"""`busload tenants` and `busload keys`. Run in this process, since they only talk to Redis."""

import json
import re

import pytest

from busload.store.keys import FORMAT
from busload.store.tenants import key_hash


def test_set_changes_only_what_its_flags_name(busload, monkeypatch):
    monkeypatch.setenv("BUSLOAD_MAX_QUEUED_ITEMS", "7")  # a worker's setting
    busload("tenants set search --weight 2 --tokens-per-minute 2000000 --requests-per-minute 5 --models b,a")
    busload("tenants set search --requests-per-minute 0 --top-priority 3")
    assert busload("tenants list").splitlines()[1].split() == [
        "search",
        "2",
        "-",
        "2,000,000",
        "-",
        "3",
        "a,b",
        "0",
    ]
    busload("tenants set search --models *")
    assert json.loads(busload("tenants list --json"))[0]["models"] is None


def test_a_key_is_printed_alone_and_is_revoked_by_its_id_by_itself_or_with_its_tenant(busload):
    busload("tenants set search")
    printed = [busload(f"keys create {name}") for name in ("search", "search", "search", "default")]
    assert all(re.fullmatch(r"busload_[0-9a-f]{48}\n", key) for key in printed)
    ids = [key_hash(key.strip().encode())[:12] for key in printed]

    def live():
        return {key["id"] for key in json.loads(busload("keys list --json")) if not key["revoked"]}

    assert live() == set(ids)
    assert ids[3] not in busload("keys list search")
    busload(f"keys revoke {ids[0]}")
    assert printed[1].strip() not in busload(f"keys revoke {printed[1]}")
    assert live() == set(ids[2:])
    busload("tenants remove search")
    assert live() == {ids[3]}
    assert [tenant["name"] for tenant in json.loads(busload("tenants list --json"))] == ["default"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("tenants set a:b", "cannot name a tenant"),
        ("tenants set a --weight 0", "--weight"),
        ("tenants set a --weight nan", "--weight"),
        ("tenants set a --top-priority 10", "--top-priority"),
        ("tenants set a --tokens-per-minute 99999999999999", "--tokens-per-minute"),
        ("tenants set a --models ,", "--models"),
        ("tenants remove a", "no tenant named 'a'"),
        ("keys create a", "no tenant named 'a'"),
        ("keys list a", "no tenant named 'a'"),
        ("keys revoke a", "neither a key nor a key's id"),
        ("gateway --tenants-file nowhere.json", "nowhere.json: No such file"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(busload, shared_stack, line, complaint):
    assert re.fullmatch(f"busload: .*{complaint}.*\n", busload(line, status=1))
    assert set(shared_stack.redis.client.keys()) <= {FORMAT.encode()}
