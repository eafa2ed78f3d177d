-- A request's changes of state. It is queued, running or delayed, and then final for good.

#include records
#include results
#include usage

local CANCELLED = 'the request was cancelled'
local STUB_BYTES = 64

-- Charge an open request to a line, or with a `sign` of -1 give that back. Stock Celery has no quota.
local function charge(line, record, sign)
  if record.life == 'stock' then return end
  local account = line.account
  account.items, account.bytes = account.items + sign * record.items, account.bytes + sign * record.bytes
end

-- A call's own caller gives up by its deadline, so it needs no timer.
local function has_timer(record) return record.deadline and record.life ~= 'call' end

-- Make a request one of a line's, and queued. The caller puts its message there.
local function enter(line, record)
  record.line, record.state = line.name, 'queued'
  line.account.queued = line.account.queued + 1
  charge(line, record, 1)
  if has_timer(record) then set_timer(line.queue, 'expire ' .. record.id, record.deadline) end
  save(record)
end

-- Undo all that `enter` did, but for the state.
local function leave(line, record)
  charge(line, record, -1)
  if has_timer(record) then clear_timer(line.queue, 'expire ' .. record.id) end
end

-- Returns the request's line. The state is nil for one that is about to enter another.
-- A queued one that ends leaves its message in line, dead, since taking one from the middle of a list means walking it.
local function set_state(record, state)
  local line, was = line_named(record.line), record.state
  local account = line.account
  if was == 'running' then
    gather('HDEL', $LEASE .. record.owner, record.id)
    line.estimates.share = line.estimates.share + record.tokens
    record.alone = nil
  elseif was == 'delayed' then
    clear_timer(line.queue, 'wake ' .. record.id)
  elseif state ~= 'running' then
    account.dead, line.newly_dead = account.dead + 1, line.newly_dead + 1
    account.dead_bytes = account.dead_bytes + (record.blobs and STUB_BYTES or record.size)
  end
  account[was] = account[was] - 1
  if OPEN[state] then account[state] = account[state] + 1 end
  record.state = state
  return line
end

-- What stood in line for a request that is running or delayed.
local function entry_of(record)
  return record.blobs and stub_of(record) or call('HGET', $LEASE .. record.owner, record.id)
end

-- Put such a request at the front of its line.
local function requeue(record)
  push_front(set_state(record, 'queued'), entry_of(record))
  save(record)
end

-- Store a final state and its result. With `callbacks`, the request waits in the outbox, and neither its message nor
-- a copy of its result expires until a worker has sent those.
local function finish(record, state, result, callbacks)
  local line = set_state(record, state)
  leave(line, record)
  line.usage[state] = line.usage[state] + 1
  if record.prompt then count_tokens(line, record.prompt, record.completion or 0, record.cached or 0) end
  if record.life ~= 'stock' then line.estimates.meter = line.estimates.meter + record.tokens end

  record.ended, record.expires = now, now + record.ttl
  store_result(line, record, result)
  if callbacks then
    call('COPY', $RESULT .. record.id, blob_key(record.id, 2), 'REPLACE')
    call('PERSIST', blob_key(record.id, 2))
    call('ZADD', $OUTBOX, text(now), record.id)
    record.blobs, record.expires = 2, nil
  elseif record.blobs and not record.retains then
    drop_blobs(record)
  end
  local is_small_success = state == 'succeeded' and not result.upload and #result <= $LARGE_BYTES
  notify(record, is_small_success and #result or state)
  record.bytes, record.tokens, record.deadline, record.watchers = nil, nil, nil, nil
  save(record)
end

-- End a request over its worker's head. Only a worker can read a stock message's callbacks, so it may have some.
local function abort(record, state, code, message)
  if record.state == 'running' then call('PUBLISH', $ENDED .. record.owner, record.id) end
  record.error = code
  finish(record, state, failure(record.id, state, code, message), record.life == 'stock')
end

local function cancel(record) abort(record, 'cancelled', 'cancelled', CANCELLED) end

-- `load`, which first expires a request that is overdue.
local function current(id)
  local record = load(id)
  if record and record.deadline and record.deadline <= now then
    abort(record, 'expired', 'expired', 'the request was not done by its deadline')
  end
  return record
end

-- `current`, for a caller who may name only its own `tenant`'s requests. A stock task's id does not show whose it is.
local function current_for(query)
  local record = current(query.id)
  local is_foreign = record and record.line and query.tenant and select(3, parse_line(record.line)) ~= query.tenant
  return not is_foreign and record or nil
end

local function is_claimed_by(record, owner, serial)
  return record.state == 'running' and record.owner == owner and record.serial == serial
end
