-- Renew a worker's lease, and recover the requests of leases that have lapsed.
-- In:  {owner, lease, uptime, worker, maxmemory, recent: {queue: {field: amount}}, wanted: {queue: for how long},
--      generation, aliases: {an alias's queue: its model's}}
--      `uptime` is Redis's, on a worker's first call, and 0 afterwards.
-- Out: {generation, callbacks_due, redone, poisoned: [record]}

#include prelude
#include flush
#include attendance
#include leases

local POISON = 'three workers died while running it, the last with nothing else in hand'
local MAX_RECOVERED, MAX_FORWARDED = 512, 512

local report = { redone = 0, poisoned = {}, generation = call('HGET', $CATALOG, $GENERATION) or '' }

local function description_of(owner) return cjson.decode(call('HGET', $WORKERS, owner) or '{}') end

local function recover(owner, blame)
  for _, record in ipairs(held_by(owner)) do
    if blame and not survives_blame(record, POISON) then
      table.insert(report.poisoned, record)
    else
      requeue(record)
      tally_total(queue_of(record), 'redone', 1)
      report.redone = report.redone + 1
    end
  end
  call('ZREM', $LEASES, owner)
  call('HDEL', $WORKERS, owner)
end

-- Stock Celery knows nothing of aliases, and sends to the queue that the name would have.
local function forward(alias, queue)
  for lane = 0, LANES - 1 do
    local from, to = list_key(alias, lane, $DEFAULT_TENANT), list_key(queue, lane, $DEFAULT_TENANT)
    local count = math.min(call('LLEN', from), MAX_FORWARDED)
    for _ = 1, count do call('LMOVE', from, to, 'RIGHT', 'LEFT') end
    if count > 0 then call('PUBLISH', $WORK .. queue, $DEFAULT_TENANT) end
  end
end

-- Since when this worker has seen no outage. A gap in its own renewals is the sign of one.
local before = description_of(args.owner)
local has_kept_up = before.renewed and now - before.renewed < args.lease / 2
local steady_since = has_kept_up and before.steady_since or now - args.uptime
-- A new worker has no gap of its own to go by. A gap in everybody's calls is a reason to wait; but not to withhold the
-- blame, since the death of the only worker leaves one too.
local reachable_since = math.max(steady_since, attend(args.lease / 2))

args.worker.renewed, args.worker.lease, args.worker.steady_since = now, args.lease, steady_since
call('HSET', $WORKERS, args.owner, cjson.encode(args.worker))
call('ZADD', $LEASES, text(now + args.lease), args.owner)
if call('GET', $MAXMEMORY) ~= text(args.maxmemory) then call('SET', $MAXMEMORY, text(args.maxmemory)) end
for queue, wait in pairs(args.wanted) do call('ZADD', $QUEUES, text(now + wait), queue) end
for queue, amounts in pairs(args.recent) do
  for field, amount in pairs(amounts) do tally_recent(queue, field, amount) end
end

for _, owner in ipairs(call('ZRANGE', $LEASES, '-inf', '(' .. text(now), 'BYSCORE', 'LIMIT', 0, 16)) do
  local worker = description_of(owner)
  -- One that was last heard from before an outage ended gets a whole lease to come back, and is not blamed.
  local renewed = worker.renewed or 0
  local has_had_its_chance = renewed >= reachable_since or now - reachable_since >= (worker.lease or args.lease)
  if has_had_its_chance and report.redone < MAX_RECOVERED then recover(owner, renewed >= steady_since) end
end

if report.generation == args.generation then
  for alias, queue in pairs(args.aliases) do forward(alias, queue) end
end
report.callbacks_due = #report.poisoned > 0 or call('ZCOUNT', $OUTBOX, '-inf', text(now)) > 0
return flush(cjson.encode(report))
