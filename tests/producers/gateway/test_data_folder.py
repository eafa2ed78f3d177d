"""A data folder belongs to one fleet and one user, and remembers that there were keys."""

import shutil

import pytest

from tests.support.gateway import start_gateway
from tests.support.processes import Stack
from tests.support.tenants import new_key, status_with
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def other(tmp_path):
    with Stack(tmp_path / "other") as other:
        yield other


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The default data folder."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    return tmp_path / "share/busload"


def upload(gateway):
    return gateway.openai.files.create(file=("in.jsonl", b"{}"), purpose="batch").id


def files_of(gateway):
    return [file.id for file in gateway.openai.files.list()]


def test_two_fleets_with_default_flags_each_keep_their_own_files_through_a_loss_of_data(stack, other, home):
    gateways = [start_gateway(each, data_dir=None) for each in (stack, other)]
    uploaded = [[upload(gateway)] for gateway in gateways]
    for gateway, each in zip(gateways, (stack, other), strict=True):
        gateway.kill()
        each.redis.client.flushall()
    assert [files_of(start_gateway(each, data_dir=None)) for each in (other, stack)] == uploaded[::-1]


def test_a_folder_that_is_named_is_refused_to_a_second_fleet(stack, other):
    start_gateway(stack)
    done = other.run("gateway", "--port", 0, "--data-dir", stack.folder / "data")
    assert f"belongs to the fleet at {stack.url}" in done.stderr


def test_a_fleet_keeps_its_folder_when_its_replica_takes_over_at_another_address(stack, other):
    gateway = start_gateway(stack)
    uploaded = upload(gateway)
    stack.redis.client.config_set("repl-diskless-sync-delay", 0)
    other.redis.client.replicaof("127.0.0.1", stack.redis.port)
    wait_until(lambda: other.redis.client.exists("busload:fleet"))
    other.redis.client.replicaof("NO", "ONE")
    gateway.kill()
    stack.redis.kill()
    assert files_of(start_gateway(other, data_dir=stack.folder / "data")) == [uploaded]


def test_a_folder_from_before_folders_had_owners_opens_and_is_made_private(stack, other, home):
    uploaded = upload(start_gateway(other))
    shutil.copytree(other.folder / "data/files", home / "files")
    home.chmod(0o755)
    assert (files_of(start_gateway(stack, data_dir=None)), home.stat().st_mode & 0o777) == ([uploaded], 0o700)


def test_nothing_in_a_new_folder_is_open_to_other_users(stack):
    upload(start_gateway(stack))
    folder = stack.folder / "data"
    assert [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_a_gateway_that_had_keys_starts_closed_on_a_wiped_redis(stack):
    gateway = start_gateway(stack, no_auth=True)
    new_key(stack, "acme")
    wait_until(lambda: status_with(gateway, None) == 401)
    gateway.kill()
    stack.redis.client.flushall()
    assert status_with(start_gateway(stack, no_auth=True), None) == 401
