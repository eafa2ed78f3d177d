"""What a worker sees waiting for the models that it lists."""

import math
from contextlib import closing

import pytest

from busload.store.backlog import read_backlog
from busload.store.connection.address import Address
from busload.store.connection.blocking import Connection
from tests.support.line import Line
from tests.support.stock import stock_celery


@pytest.fixture
def line(shared_stack, request):
    with closing(Connection(Address.parse(shared_stack.url))) as connection:
        yield Line(connection, request.node.name[:40])


def lanes_of(line):
    return read_backlog(line.connection, [line.queue]).get(line.queue, {})


def tokens_of(line):
    return {lane: tokens for lane, (tokens, _, _) in lanes_of(line).items()}


def test_each_lane_sums_every_tenants_tokens(line):
    line.admit(3, items=2, tokens=10)
    line.admit(4, tenant="acme", items=2, tokens=10)
    line.admit(1, lane=3, tenant="acme", tokens=500)
    assert tokens_of(line) == {0: 70, 3: 500}


def test_running_or_cancelled_requests_do_not_wait(line):
    ids = line.admit(6, tokens=10)
    line.claim([2, 0, 0, 0])
    line.cancel([ids[2], ids[4]])
    assert tokens_of(line) == {0: 20}


def test_a_queue_whose_work_is_all_cancelled_is_left_out(line):
    line.cancel(line.admit(2) + line.admit(2, tenant="acme"))
    assert read_backlog(line.connection, [line.queue]) == {}


def test_stock_celery_messages_count(line, shared_stack):
    with stock_celery(shared_stack.url) as app:
        app.send_task("busload.embed", kwargs={"input": ["kettle"]}, queue=line.queue, priority=6)
    assert lanes_of(line) == {2: (64, 0, math.inf)}


def test_the_age_is_that_of_the_request_with_the_deadline(line):
    line.admit(1, tenant="acme", expires=500)
    _, oldest, deadline = lanes_of(line)[0]
    assert oldest + deadline == pytest.approx(500)


def test_an_empty_queue_costs_one_command(line, shared_stack):
    def commands(queues):
        shared_stack.redis.client.config_resetstat()
        assert list(read_backlog(line.connection, [*queues, line.queue])) == [line.queue]
        return sum(each["calls"] for each in shared_stack.redis.client.info("commandstats").values())

    line.admit(1)
    commands([])  # which loads the script
    assert commands([f"busload.embed.{number}" for number in range(20)]) == commands([]) + 20
