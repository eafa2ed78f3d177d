import math
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from busload.batching.window.line import OVERTAKING_SECONDS, SLICES_PER_BATCH, URGENCY_SECONDS, Ticket
from busload.batching.window.pace import ROUND_TRIP_MEMORY, Limits, Pace
from busload.batching.window.window import Window
from busload.wire.lanes import LANES


def window_of(size=4, tokens=800, wait=1.0):
    return Window(Pace(Limits(size, tokens, wait)))


def add(window, name, tokens=(1,), now=0.0, **fields):
    ticket = Ticket(name, tokens, **{"arrived": now, **fields})
    window.add(ticket, now)
    return ticket


def names(batch):
    return "".join(span.ticket.request * (span.stop - span.start) for span in batch.spans)


def drain(window, now=1.0):
    return [names(batch) for batch in iter(lambda: window.take(now), None)]


def test_a_key_that_is_unequal_to_itself_still_leaves():
    window = window_of(wait=0)
    add(window, "a", key=math.nan)
    assert names(window.take(0)) == "a"


def test_a_batch_mixes_tenants_by_weight_and_keeps_each_ones_order():
    window = window_of(size=6, wait=0)
    add(window, "a", [10] * 4, tenant="one", backlog=True)
    add(window, "b", [10] * 9, tenant="one", backlog=True)
    add(window, "x", [10] * 8, tenant="two", weight=2, backlog=True)
    assert ["".join(sorted(batch)) for batch in drain(window)] == ["aaxxxx", "aaxxxx", "bbbbbb", "bbb"]


def test_a_tenant_with_a_backlog_runs_in_slices_only_while_a_light_one_is_about():
    window = window_of(size=1000, wait=0)
    add(window, "h", [10] * 500, tenant="heavy")
    add(window, "b", [10] * 500, tenant="bulk", backlog=True)
    assert window.take(0).tokens == 800
    add(window, "l", [10], tenant="light")
    assert "l" in names(window.take(0))
    assert window.take(URGENCY_SECONDS - 0.01).size == 80 // SLICES_PER_BATCH
    assert window.take(URGENCY_SECONDS).tokens == 800


def test_deadlines_do_not_overtake_a_request_for_ever():
    window = window_of()
    add(window, "a")
    add(window, "b", now=1, deadline=99)
    add(window, "c", now=OVERTAKING_SECONDS, deadline=50)
    assert drain(window, now=10) == ["bac"]


def test_a_full_batch_leaves_at_once():
    window = window_of(size=2)
    add(window, "a")
    assert window.take(0) is None
    add(window, "b")
    batch = window.take(0)
    assert (names(batch), batch.reason) == ("ab", "size")


def test_a_batch_leaves_when_its_oldest_item_has_waited_long_enough():
    window = window_of()
    assert window.due(0) == math.inf
    add(window, "a", now=5)
    add(window, "b", now=5.9)
    assert (window.due(5.9), window.take(5.99)) == (6, None)
    batch = window.take(6)
    assert (names(batch), batch.reason, batch.oldest) == ("ab", "time", 5)


def test_a_backlog_does_not_wait_again():
    window = window_of()
    add(window, "a", now=10, arrived=0)
    assert drain(window, now=10) == ["a"]


def test_an_item_that_does_not_fit_stays_first_in_line():
    window = window_of(tokens=10)
    for name, tokens in zip("abc", (6, 5, 1), strict=True):
        add(window, name, [tokens])
    assert drain(window) == ["a", "bc"]


def test_an_item_over_the_token_budget_runs_alone():
    window = window_of(tokens=48)
    for name, tokens in zip("abc", (5, 150, 5), strict=True):
        add(window, name, [tokens])
    assert drain(window) == ["a", "b", "c"]


def test_large_requests_span_batches():
    window = window_of(size=4)
    add(window, "a", [1] * 5)
    add(window, "b", [1] * 5)
    assert drain(window) == ["aaaa", "abbb", "bb"]


def test_only_equal_keys_share_a_batch():
    window = window_of()
    for name, key in zip("abc", (1, 2, 1), strict=True):
        add(window, name, key=key)
    assert drain(window) == ["ac", "b"]


def test_the_nearest_deadline_goes_first():
    window = window_of()
    for name, deadline in zip("abcd", (math.inf, 9, 5, 9), strict=True):
        add(window, name, deadline=deadline)
    assert drain(window) == ["cbda"]


def test_the_rest_of_a_withdrawn_request_never_runs():
    window = window_of(size=2)
    ticket = add(window, "a", [1] * 5)
    add(window, "b")
    window.take(0)
    window.remove(ticket)
    window.remove(ticket)
    assert drain(window) == ["b"]


def test_a_shrunken_window_never_grows_back():
    window = window_of(size=4)
    window.shrink(2, 800)
    window.shrink(3, 800)
    add(window, "a", [1] * 4)
    assert drain(window) == ["aa", "aa"]


def test_room_is_what_the_next_batch_lacks_in_items_or_in_tokens():
    window = window_of(size=100, tokens=1000)
    add(window, "a", [1] * 30)
    assert window.room(0)[0] == 70
    window = window_of(size=100, tokens=1000)
    add(window, "a", [50] * 16)
    assert window.room(0)[0] == 4


def test_urgent_work_does_not_wait_behind_a_lower_lanes_full_batch():
    window = window_of()
    add(window, "z", [1] * 4, lane=3)
    add(window, "a")
    first = window.take(0)
    assert (names(first), first.reason, drain(window, now=0)) == ("a", "priority", ["zzzz"])


def test_lower_lanes_run_in_slices_only_while_urgent_work_is_about():
    window = window_of(size=1000, tokens=800)
    add(window, "z", [10] * 500, lane=3)
    assert window.take(0).tokens == 800
    add(window, "a")
    assert names(window.take(0)) == "a"
    assert window.take(URGENCY_SECONDS - 0.01).size == 80 // SLICES_PER_BATCH
    assert window.take(URGENCY_SECONDS).tokens == 800


@pytest.mark.parametrize("lower", [[3], [1, 2, 3]])
@pytest.mark.parametrize("item_tokens", [7, 300])
def test_under_contention_the_lower_lanes_keep_a_tenth_of_the_tokens(lower, item_tokens):
    window, served = window_of(size=32), Counter()
    add(window, "a", [25] * 20_000)
    for lane in lower:
        add(window, "z", [item_tokens] * 20_000, lane=lane)
    for _ in range(500):
        batch = window.take(1)
        served[batch.spans[0].ticket.lane] += batch.tokens
    assert served.keys() == {0, *lower}
    assert 1 - served[0] / served.total() == pytest.approx(0.1, abs=0.005)


class WindowMachine(RuleBasedStateMachine):
    """The model is a plain list of the items that have not left, as (ticket, index), in line order."""

    @initialize(size=st.integers(1, 8), tokens=st.integers(1, 64), wait=st.sampled_from([0, 0.5, 3]))
    def start(self, size, tokens, wait):
        self.size, self.tokens, self.wait = size, tokens, wait
        self.window = window_of(size, tokens, wait)
        self.now = 0.0
        self.items = []
        self.tickets = []
        self.last_used = dict.fromkeys(LANES, -math.inf)
        self.passed_over = Counter()  # the tokens that each lane has waited out and not yet cashed in

    @rule(
        tokens=st.lists(st.integers(1, 12) | st.just(100), min_size=1, max_size=10),
        lane=st.sampled_from(LANES),
        age=st.sampled_from([0, 1]),
        deadline=st.sampled_from([math.inf, 10, 20]),
        key=st.sampled_from([None, "other"]),
    )
    def arrive(self, tokens, lane, age, deadline, key):
        ticket = Ticket(len(self.tickets), tokens, lane, self.now - age, deadline, key)
        self.window.add(ticket, self.now)
        self.tickets.append(ticket)
        # It stands behind the last in its lane that is as urgent, or has been held too long to overtake.
        ahead = [
            place + 1
            for place, (other, _) in enumerate(self.items)
            if other.lane == lane
            and (other.deadline <= deadline or self.now - other.added >= OVERTAKING_SECONDS)
        ]
        place = max(ahead, default=0)
        self.items[place:place] = [(ticket, index) for index in range(len(tokens))]
        self.last_used[lane] = self.now

    @rule(seconds=st.sampled_from([0.25, 1, URGENCY_SECONDS]))
    def pass_time(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.tickets)
    @rule(data=st.data())
    def withdraw(self, data):
        ticket = self.tickets[data.draw(st.integers(0, len(self.tickets) - 1))]
        self.window.remove(ticket)
        self.items = [item for item in self.items if item[0] is not ticket]

    @rule(size=st.integers(1, 8), tokens=st.integers(1, 64))
    def shrink(self, size, tokens):
        self.window.shrink(size, tokens)
        self.size, self.tokens = min(self.size, size), min(self.tokens, tokens)

    @rule()
    def take(self):
        waiting = {ticket.lane for ticket, _ in self.items}
        room = self.window.room(self.now)
        batch = self.window.take(self.now)
        if batch is None:
            assert all(self.now < ticket.arrived + self.wait for ticket, _ in self.items)
            assert all(room), "a lane with no room and no batch would be stuck until its time is up"
            return
        taken = [(span.ticket, index) for span in batch.spans for index in range(span.start, span.stop)]
        lane = taken[0][0].lane
        assert taken == self.expected_batch(lane)
        assert batch.size == len(taken)
        assert batch.tokens == sum(ticket.tokens[index] for ticket, index in taken)
        assert batch.oldest == min(ticket.arrived for ticket, _ in taken)
        self.check_turn(lane, batch.tokens, waiting)
        self.items = [item for item in self.items if item not in taken]
        self.last_used[lane] = self.now

    def expected_batch(self, lane):
        """The longest run from the front of the lane's line that the limits allow, and at least one item."""
        line = [item for item in self.items if item[0].lane == lane]
        sliced = any(self.now - self.last_used[higher] < URGENCY_SECONDS for higher in range(lane))
        budget = self.tokens // SLICES_PER_BATCH if sliced else self.tokens
        batch = [item for item in line if item[0].key == line[0][0].key][: self.size]
        while len(batch) > 1 and sum(ticket.tokens[index] for ticket, index in batch) > budget:
            batch.pop()
        return batch

    def check_turn(self, lane, tokens, waiting):
        """A lower lane goes ahead of a more urgent one only within its tenth."""
        if lane != min(waiting):
            self.passed_over[lane] -= 9 * tokens
            assert self.passed_over[lane] >= 0
            return
        for lower in waiting - {lane}:
            self.passed_over[lower] += tokens

    @invariant()
    def holds_exactly_what_has_not_left(self):
        assert len(self.window) == len(self.items)
        oldest = min((ticket.arrived for ticket, _ in self.items), default=math.inf)
        assert self.window.due(self.now) == oldest + self.wait

    def teardown(self):
        if hasattr(self, "window"):
            self.now += self.wait
            while self.items:
                self.take()
            assert self.window.take(self.now) is None


TestWindowMachine = WindowMachine.TestCase
TestWindowMachine.settings = settings(
    max_examples=100, stateful_step_count=30, deadline=None, derandomize=True
)


@pytest.mark.parametrize(("seconds", "batches"), [(0.5, 1), (0.015, 2), (0.001, 4)])
def test_a_window_has_room_for_the_batches_that_run_while_one_is_prepared(seconds, batches):
    pace = Pace(Limits(256, 32768, 0.0))
    pace.ran(0.0, 256, 32768, seconds, 0.0)
    assert Window(pace).room(0.0)[0] == batches * 256


def test_one_large_batch_that_failed_at_once_does_not_leave_a_slow_engine_claiming_ahead():
    pace = Pace(Limits(32, 8192, 0.0))
    pace.ran(0.0, 32, 8192, 0.001, 0.0)
    pace.ran(1.0, 32, 1024, 0.5, 0.0)
    assert Window(pace).room(1.0)[0] == 32


@pytest.mark.parametrize(
    ("round_trip", "seconds", "batches"), [(0.02, 0.01, 7), (0.02, 0.5, 1), (0.0005, 0.0001, 1)]
)
def test_a_window_has_room_for_the_batches_that_run_while_redis_answers(round_trip, seconds, batches):
    pace = Pace(Limits(32, 8192, 0.0))
    for _ in range(ROUND_TRIP_MEMORY):
        pace.called_redis(round_trip)
    pace.called_redis(5)  # a stall is no distance
    pace.ran(0.0, 32, 320, seconds, 0.0)
    assert Window(pace).room(0.0)[0] == batches * 32
