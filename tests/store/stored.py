"""All that a small Redis holds, and the checks that its accounts and timers follow from its records."""

import json
import re
from collections import Counter, defaultdict

from busload.store import keys
from busload.store.records import Line, parse_line, read_record
from busload.store.scripts import as_dict
from busload.wire.lanes import LANES
from busload.wire.tenants import DEFAULT_TENANT
from tests.store.model import OPEN

_DUMP = """
local read = {
  string = { 'GET' }, list = { 'LRANGE', 0, -1 }, hash = { 'HGETALL' }, set = { 'SMEMBERS' },
  zset = { 'ZRANGE', 0, -1, 'WITHSCORES' }, stream = { 'XRANGE', '-', '+' },
}
local found = {}
for i, key in ipairs(redis.call('KEYS', '*')) do
  local type = redis.call('TYPE', key).ok
  local value = redis.call(read[type][1], key, unpack(read[type], 2))
  found[i] = { key, type, redis.call('PEXPIRETIME', key), value }
end
return found
"""
_ADMITTED = (b"stub ", b'{"headers":{"busload":3,')
_LANE_SUMS = ("queued", "running", "delayed", "items", "bytes", "kept")
_FLEET_SUMS = ("delayed", "items", "bytes", "kept")


class Stored:
    def __init__(self, redis):
        self.values, self.expiries = {}, {}
        for key, kind, expires, value in redis.eval(_DUMP, 0):
            if kind in (b"hash", b"zset"):
                convert = float if kind == b"zset" else bytes
                value = {field.decode(): convert(each) for field, each in as_dict(value).items()}
            self.values[key.decode()] = value
            if expires > 0:
                self.expiries[key.decode()] = expires
        self.records = {id: read_record(record) for id, record in self.under(keys.RECORD).items()}

    def under(self, prefix):
        return {key.removeprefix(prefix): each for key, each in self.values.items() if key.startswith(prefix)}

    def fields(self, key):
        """Of a hash or a sorted set."""
        return self.values.get(key, {})

    def lists(self, queues):
        """By line, its messages, front first."""
        lists = {}
        for queue in queues:
            lines = [Line(lane, DEFAULT_TENANT, queue) for lane in LANES]
            for place in self.under(keys.queue_key(queue, "line:")):
                lines.append(Line(int(place[0]), place[2:], queue))
            for line in lines:
                if messages := self.values.get(keys.line_key(queue, line.lane, line.tenant)):
                    lists[line] = messages[::-1]
        return lists

    def check_accounts(self, queues):
        """Each line's, lane's and tenant's, and the fleet's."""
        lists, due = self.lists(queues), defaultdict(Counter)
        for line, account in self._implied_accounts(queues, lists).items():
            key = keys.queue_key(line.queue, "accounts")
            due[key, f"{line.lane}:{line.tenant}"] = account
            due[key, str(line.lane)].update({name: account[name] for name in _LANE_SUMS})
            for field in (line.tenant, keys.FLEET_ACCOUNT):
                due[keys.ACCOUNTS, field].update({name: account[name] for name in _FLEET_SUMS})

        stored = {}
        for key in (keys.ACCOUNTS, *(keys.queue_key(queue, "accounts") for queue in queues)):
            stored |= {(key, field): json.loads(account) for field, account in self.fields(key).items()}
        for line, messages in lists.items():
            account = stored.get((keys.queue_key(line.queue, "accounts"), f"{line.lane}:{line.tenant}"), {})
            _check_list(line, messages, account)
        assert _without_zeros(stored) == _without_zeros(due)

    def check_timers(self, queues):
        for queue in queues:
            due = {f"unkeep {field}": int(field.split()[0]) for field in self._kept(queue)}
            for id, record in self.records.items():
                if record["state"] in OPEN and parse_line(record["line"]).queue == queue:
                    if "deadline" in record and record["life"] != "call":
                        due[f"expire {id}"] = record["deadline"]
                    if record["state"] == "delayed":
                        due[f"wake {id}"] = record["arrived"]
            assert self.fields(keys.queue_key(queue, "timers")) == due
            assert not due or self.fields(keys.ALARMS)[queue] <= min(due.values())

    def check_kept(self, queues, now):
        """Until a period is over, it is charged for each result in it, but for those that were dropped."""
        charged = Counter()
        for queue in queues:
            charged.update(self._kept(queue))
        for record in self.records.values():
            if "kept" in record:
                charged[f"{record['period']} {record['line']}"] -= record["kept"]
        for field, unexplained in charged.items():
            # Some results of the period that is running out may have expired already.
            assert unexplained == 0 or (unexplained > 0 and int(field.split()[0]) - now < 5000), field

    def _kept(self, queue):
        return {field: int(count) for field, count in self.fields(keys.queue_key(queue, "kept")).items()}

    def _implied_accounts(self, queues, lists):
        accounts = defaultdict(Counter)
        for record in self.records.values():
            if record["state"] in OPEN:
                account = accounts[parse_line(record["line"])]
                account[record["state"]] += 1
                if record["life"] != "stock":
                    account.update(items=record["items"], bytes=record["bytes"])
        for queue in queues:
            for field, count in self._kept(queue).items():
                accounts[parse_line(field.partition(" ")[2])]["kept"] += count
        for line, messages in lists.items():
            admitted = sum(message.startswith(_ADMITTED) for message in messages)
            accounts[line]["dead"] = admitted - accounts[line]["queued"]
        return accounts


def _check_list(line, messages, account):
    """Check the fields of a line's account that only guide its searches, and take them out."""
    assert len(messages) > account.get("dead", 0), f"only dead messages are left in {line}"
    assert bool(account.pop("dead_bytes", 0)) <= bool(account.get("dead"))
    assert account.pop("swept", 0) <= len(messages)
    looked_at = account.pop("sorted", 0)
    assert looked_at <= len(messages)
    unadopted = [message for message in messages[:looked_at] if not message.startswith(_ADMITTED)]
    assert not any(re.search(rb'"busload_tenant": "(?!default")', message) for message in unadopted)


def _without_zeros(accounts):
    counts = {place: {name: n for name, n in account.items() if n} for place, account in accounts.items()}
    return {place: account for place, account in counts.items() if account}
