-- Renew a lease, and do what any worker may do for all: recover the requests of lapsed leases,
-- expire the overdue, queue those whose eta has come, and give up versions that have no worker.
-- In:  {owner, lease, uptime, worker: {queue, fingerprint?, ...}, recent: {field: amount}, kind, default?, versions?}
--      `uptime` is Redis's, on a worker's first call, and 0 afterwards. `default` and `versions` are the last reply's.
-- Out: {registered, callbacks_due, redone, poisoned: [[id, queue, arrived]], default?: {name, rank}, versions?}

local RECOUNT_MS = 5000
local POISON = 'three workers died while running it, the last with nothing else in hand'
local report = { redone = 0, poisoned = {} }

local function recover(owner, blame)
  for _, record in ipairs(held_by(owner)) do
    if blame and not survives_blame(record, POISON) then
      table.insert(report.poisoned, { record.id, model_queue(record.queue), record.arrived / 1000 })
    else
      put_back(record)
      tally(COUNTERS .. model_queue(record.queue), 'redone', 1)
      report.redone = report.redone + 1
    end
  end
  call('ZREM', LEASES, owner)
  call('HDEL', WORKERS, owner)
end

local function described(owner) return cjson.decode(call('HGET', WORKERS, owner) or '{}') end

local function keep_default(remembered)
  if remembered then restore_default(args.kind, remembered) end
  local rank = tonumber(call('HGET', DEFAULT_RANKS, args.kind))
  return rank and { name = call('HGET', DEFAULTS, args.kind), rank = rank }
end

-- Since when this worker has seen no outage. A gap in its own renewals is the sign of one.
local before = described(args.owner)
local steady_since = before.renewed and now - before.renewed < args.lease / 2 and before.steady_since
  or now - args.uptime
-- A new worker has no gap of its own to go by. A gap in everybody's calls is a reason to wait; but not to withhold the
-- blame, since the death of the only worker leaves one too.
local attended_since = attend(args.lease / 2)
local reachable_since = math.max(steady_since, attended_since)

args.worker.renewed, args.worker.lease, args.worker.steady_since = now, args.lease, steady_since
call('ZADD', LEASES, now + args.lease, args.owner)
call('HSET', WORKERS, args.owner, cjson.encode(args.worker))
for field, amount in pairs(args.recent) do tally_recent(args.worker.queue, field, amount) end

for _, owner in ipairs(call('ZRANGE', LEASES, '-inf', '(' .. now, 'BYSCORE', 'LIMIT', 0, 16)) do
  local worker = described(owner)
  -- Last heard from before an outage ended: it gets a whole lease to come back, and is not blamed if it doesn't.
  local renewed = worker.renewed or 0
  if renewed >= reachable_since or now - reachable_since >= (worker.lease or args.lease) then
    recover(owner, renewed >= steady_since)
  end
end

flush()
expire_overdue()

local is_shared, recounted = unpack(call('HMGET', QUOTA .. args.worker.queue, 'shared', 'recounted'))
if is_shared and now - (recounted or 0) >= RECOUNT_MS then
  call('HSET', QUOTA .. args.worker.queue, 'recounted', now)
  recount(args.worker.queue)
end

local due = call('ZRANGE', DELAYED, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1000)
for i = #due, 1, -1 do
  call('ZREM', DELAYED, due[i])
  local record = load(due[i])
  if record and record.state == 'queued' then put_back(record) end
end

report.default = keep_default(args.default)
report.registered = registry_entry(args.worker.queue) ~= false
if args.worker.fingerprint then
  local versions, is_known = keep_versions(args.worker.queue, args.worker.fingerprint, args.versions, args.lease)
  report.versions, report.registered = versions, report.registered and is_known
end
give_up_overdue(attended_since)
report.callbacks_due = call('ZCOUNT', OUTBOX, '-inf', now) > 0
return flush(cjson.encode(report))
