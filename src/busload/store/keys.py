"""Every key and channel that busload uses. A name that ends in ":" or "-" is a prefix.

The Lua scripts get these constants under the same names. A queue's own name, which is public, comes from
`wire.models.queue_name`. Its lanes are lists in kombu's format, pushed on the left and claimed on the right.
"""

# A lane after the first is QUEUE + this + its first priority: 3, 6 or 9. A request that uses a field of
# format version V waits 4 * (V - 1) lanes further on (12, 15...), where no worker before V looks, and the
# tenant numbered T has its lists another 64 * T further on.
LANE_SEPARATOR = "\x06\x16"
# QUEUE + this + a fingerprint is that version's pinned queue: where requests wait that are pinned to it while
# it stands by. It has lanes, a quota and shares like any queue, but its model's counters, usage and channel.
PIN_SEPARATOR = "\x06@"

RESULT = "celery-task-meta-"  # + id: string and channel; the result, in Celery's format
RECORD = "busload:request:"  # + id: hash; decides a request's state
STREAM = "busload:stream:"  # + id: list; a generation's events, numbered by position
UPLOAD = "busload:upload:"  # + id: string; as much of a large result as has arrived
PIECES = "busload:pieces:"  # + a random name: hash; a large message that is not yet admitted
PIECE = "piece:"  # + a number from 0: a field of that hash, and then of the request's record
# + a lane's list: zset; "SIZE:id" -> arrival, for the messages in it whose requests have ended
WITHDRAWN = "busload:withdrawn:"
DEADLINES = "busload:deadlines"  # zset: id -> when it expires
DELAYED = "busload:delayed"  # zset: id -> its eta
OUTBOX = "busload:outbox"  # zset: id -> when to send its Celery callbacks, or send them again
DEAD = "busload:dead"  # stream of dead letters
DEAD_SIZE = "busload:dead-size"  # hash; how many `letters` it had when last counted, and their `bytes`

LEASES = "busload:leases"  # zset: owner -> when its lease lapses
ATTENDED = "busload:attended"  # string; since when workers or waiters have been calling. It expires in a gap
HELD = "busload:held:"  # + owner: set of the ids under that lease
WORKERS = "busload:workers"  # hash: owner -> how the worker describes itself

MODELS = "busload:models"  # hash: queue -> registry entry, for the kinds of format version 1
LATER_MODELS = "busload:later-models"  # the same, for later kinds
DEFAULTS = "busload:defaults"  # hash: kind -> name
# hash: kind -> when its default was chosen or removed; or, if neither, minus when its first model loaded
DEFAULT_RANKS = "busload:default-ranks"
# hash: pinned queue -> the version's entry. The current version's is in MODELS or LATER_MODELS too
VERSIONS = "busload:versions"
CURRENT = "busload:current"  # hash: queue -> which version is current, as in lua/shared/versions.lua
GIVE_UP = "busload:give-up"  # zset: pinned queue -> when to give its version up, unless a worker renews it
ALIASES = "busload:aliases"  # hash: the queue that an alias would have as a model -> its model's name
EPOCH = "busload:epoch"  # string; random, so that a gateway can tell when Redis has lost its data
TOKENIZER = "busload:tokenizer:"  # + queue:fingerprint: string; a packed `TokenizerSpec`, which expires

# hash: name -> the fields of `wire.tenants.Tenant` as JSON. A limit that is not set is left out, and a tenant
# that is not here has a weight of 1 and no limits.
TENANTS = "busload:tenants"
API_KEYS = "busload:api-keys"  # hash: a key's SHA-256 -> its tenant, and whether it is revoked
ROSTER_STAMP = "busload:roster-stamp"  # string; new whenever either of those is written
FLEET = "busload:fleet"  # string; a random id, by which gateways tell whose a data folder is
KEYS_REQUIRED = "busload:keys-required"  # string; it lasts while some gateway requires an API key

TENANT_NUMBERS = "busload:tenant-numbers"  # zset: name -> its number, from 1
SHARES = "busload:shares:"  # + queue:LANE: zset; tenant -> the tokens that it was served, over its weight
ALLOWANCE = "busload:allowance:"  # + tenant: hash; its leaky buckets' `requests` and `tokens` `at` a time
# + a day of Unix time: set of the tenants with usage. + DAY:tenant: hash; "WHAT:queue" -> how many.
# When a name is given out again, its past moves to the tenant "NAME (removed)"
USAGE = "busload:usage:"
USAGE_TOTALS = "busload:usage-totals:"  # + queue: hash; "WHAT:tenant" -> how many, over all days

# + queue: hash. For the list N: items:N and bytes:N charged, listed:N admitted messages in line, withdrawn:N
# bytes still in it, and swept:N how far the search for those has come. For a lane: named-items:LANE and
# named-bytes:LANE, over all tenants but the default, and sorted:LANE, how far the search for their stock
# messages has come. The highest format `version` admitted; `shared`, once such a tenant has had a list; and
# when the sums were `recounted`; and current:FINGERPRINT, a 1 that spares a claim the reading of CURRENT
QUOTA = "busload:quota:"
# + queue:LANE: hash; a time -> the bytes of the default tenant's results that expire just before it.
# With :NUMBER after that, another tenant's; and with :named, those of all the others
KEPT = "busload:kept:"
COUNTERS = "busload:counters:"  # + queue: hash of totals, of requests
RECENT = "busload:recent:"  # + queue:N: hash; what happened in the Nth five seconds of Unix time

STRANDED = "busload:stranded"  # hash: a list that is no lane -> the queue that its messages were meant for
STRANDED_CURSOR = "busload:stranded-cursor"  # string; how far the search for those has come
BINDING = "_kombu.binding."  # + queue: kombu's set; it exists once a Celery app has declared the queue

WORK = "busload:work:"  # + queue: channel; "" when a lane stops being empty, an id when a held request ends
TENANT_NOTICE = "\t"  # on that channel, in place of "" for a named tenant's list; it is nobody's id
# + client: channel; {id: state} for the requests that it watches, with a small result's size for "succeeded"
INBOX = "busload:inbox:"

REPLICATED = (
    "busload:replicated"  # channel with no subscriber; a message to it gives WAIT something to wait for
)

# Celery's own consumer must listen somewhere, and on `celery` it would take other services' tasks.
PRIVATE_QUEUE = "busload.private"
# For that consumer: with kombu's keys, it would redeliver other workers' running tasks by our timeout.
UNACKED = "busload:unacked"
UNACKED_INDEX = "busload:unacked_index"
UNACKED_MUTEX = "busload:unacked_mutex"


def pinned_queue(queue: str, fingerprint: str) -> str:
    return queue + PIN_SEPARATOR + fingerprint
