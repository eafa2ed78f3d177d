"""Every key and channel that busload uses. A name that ends in ":" or "-" is a prefix.

The Lua scripts have these constants too, with a $ before each name.
"""

from busload.wire.lanes import first_priority
from busload.wire.tenants import DEFAULT_TENANT

# String: the format of all that is stored. Earlier releases expect a hash here, so they fail at once.
FORMAT = "busload:models"
THIS_FORMAT = "3"

# A request's keys end in its id.
RECORD = "busload:request:"  # string: as in records.py
RESULT = "celery-task-meta-"  # string and channel: the result, in Celery's format
STREAM = "busload:stream:"  # list: a generation's events
BLOB = "busload:blob:"  # + "N:"; string: its message for N = 1, and then its attachments
UPLOAD = "busload:upload:"  # + "NAME:BYTES"; string: a blob or a result of which so much has arrived

# A queue's keys are `queue_key(QUEUE, PART)`:
#   line:LANE:TENANT  list: a tenant's messages. The default tenant's are kombu's lists instead
#   accounts          hash: "LANE" and "LANE:TENANT" -> what they hold, as in lua/lib/lines.lua
#   shares:LANE       zset: tenant -> the tokens that it was served, over its weight
#   timers            zset: "expire ID", "wake ID" or "unkeep TIME LINE" -> when
#   kept              hash: "TIME LINE" -> the bytes of that line's results that expire by then
# The queue of a model's name also has these, for all of its versions:
#   totals            hash: requests since the model was registered, by what became of them
#   usage             hash: "WHAT:TENANT" -> how many, since then
#   loaders           set: the workers that have begun to load it since a load last ended
#   recent:N          hash: what happened in the Nth five seconds of Unix time
# And that of a version has:
#   tokenizer         string: a packed `TokenizerSpec`
LANE_SEPARATOR = "\x06\x16"  # kombu's
PIN_SEPARATOR = "\x06@"

CATALOG = "busload:catalog"  # hash: a name's queue -> its `Entry`; and GENERATION
GENERATION = "generation"  # new with each write
QUEUES = "busload:queues"  # zset: a version's or a removed name's queue -> when to see if it is still wanted
ALARMS = "busload:alarms"  # zset: queue -> no later than its first timer
ACCOUNTS = "busload:accounts"  # hash: tenant, or FLEET_ACCOUNT -> what it holds in all queues
FLEET_ACCOUNT = "*"
MAXMEMORY = "busload:maxmemory"  # string: Redis's, as a worker last read it
HOLD = "busload:hold:"  # + a tenant or a line; string: the id of the request that is next to be admitted

LEASES = "busload:leases"  # zset: owner -> when its lease lapses
LEASE = "busload:lease:"  # + owner; hash: id -> the message, as it stood in line
WORKERS = "busload:heartbeats"  # hash: owner -> how the worker describes itself
ATTENDED = "busload:attended"  # string: since when workers or waiters have been calling. It expires in a gap

OUTBOX = "busload:outbox"  # zset: id -> when to send its Celery callbacks, or send them again
DEAD = "busload:dead"  # stream of dead letters
DEAD_BYTES = "busload:dead-bytes"  # string: the size of their messages

# Hash: name -> `TenantEntry`. A tenant that is not here has a weight of 1 and no limits.
TENANTS = "busload:tenants"
TENANTS_SEEN = "busload:tenants-seen"  # set: every tenant but the default that has queued a request
API_KEYS = "busload:api-keys"  # hash: a key's SHA-256 -> its tenant, and whether it is revoked
ROSTER_STAMP = "busload:roster-stamp"  # string: new whenever TENANTS or API_KEYS is written
FLEET = "busload:fleet"  # string: a random id, by which gateways tell whose a data folder is
KEYS_REQUIRED = "busload:keys-required"  # string: it lasts while some gateway requires an API key
ALLOWANCE = "busload:allowance:"  # + tenant; hash: its leaky buckets' `requests` and `tokens` `at` a time
# + a day of Unix time; set: the tenants with usage. + "DAY:TENANT"; hash: "WHAT:QUEUE" -> how many
USAGE = "busload:usage:"

STRANDED = "busload:stranded"  # hash: a list that is no lane -> the queue that its messages were meant for
STRANDED_CURSOR = "busload:stranded-cursor"  # string: how far the search for those has come
BINDING = "_kombu.binding."  # + queue; kombu's set: it exists once a Celery app has declared the queue

WORK = "busload:work:"  # + queue; channel: a tenant's name, when its line stops being empty
ENDED = "busload:ended:"  # + owner; channel: an id, when a request under that lease is ended from outside
ORDERS = "busload:orders:"  # + owner; channel: "load", "unload" or "wake", a space and a queue
INBOX = "busload:inbox:"  # + watcher; channel: {id: its state, or the size of its small, successful result}
REPLICATED = "busload:replicated"  # channel with no subscriber: a message gives WAIT something to wait for

# Celery's own consumer must listen somewhere, and on `celery` it would take other services' tasks.
PRIVATE_QUEUE = "busload.node"
# For that consumer: with kombu's keys, it would redeliver other workers' running tasks by our timeout.
UNACKED = "busload:unacked"
UNACKED_INDEX = "busload:unacked_index"
UNACKED_MUTEX = "busload:unacked_mutex"


def queue_key(queue: str, part: str) -> str:
    return f"busload:{{{queue}}}:{part}"


def line_key(queue: str, lane: int, tenant: str = DEFAULT_TENANT) -> str:
    """A list in kombu's format, pushed on the left and claimed on the right."""
    if tenant != DEFAULT_TENANT:
        return queue_key(queue, f"line:{lane}:{tenant}")
    return f"{queue}{LANE_SEPARATOR}{first_priority(lane)}" if lane else queue


def shares_key(queue: str, lane: int) -> str:
    return queue_key(queue, f"shares:{lane}")


def blob_key(request_id: str, number: int) -> str:
    return f"{BLOB}{number}:{request_id}"


def version_queue(queue: str, fingerprint: str) -> str:
    """Where requests wait that only this version may answer, while it stands by."""
    return queue + PIN_SEPARATOR + fingerprint


def name_queue(queue: str) -> str:
    """The queue of the model's name, given that or a version's."""
    return queue.partition(PIN_SEPARATOR)[0]
