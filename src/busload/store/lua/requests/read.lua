-- Read requests, and have a client told of their changes from now on.
-- In:  [{id, for_default?, watcher?, offset?}]. With `offset`, the events after that many are read too.
-- Out: for each, [] if it is unknown, or [state, queue, look again in (-1: no need), result, events, fingerprint,
--      last claim, seam]; the fingerprint being that of the version that wrote the events;
--      or 0 if the reply had grown too large by then, and it must be asked for again.
--      A large result is given as its size, and is read with GETRANGE.

local MAX_WATCHERS_BYTES, MAX_EVENTS, MAX_REPLY_BYTES, POLL_MS = 2048, 1000, 512 * 1024, 500

local ONE_PAST_SMALL = string.format('%d', LARGE_BYTES)

local function watch(record, channel)
  local watchers = record.watchers or ''
  if string.find(watchers, channel, 1, true) then return true end
  if #watchers > MAX_WATCHERS_BYTES then return false end
  call('HSET', record.key, 'watchers', watchers .. ' ' .. channel)
  return true
end

-- The next events, and whether more are stored.
local function events_after(id, offset)
  local events, bytes = call('LRANGE', STREAM .. id, offset, offset + MAX_EVENTS - 1), 0
  for i = 1, #events - 1 do
    bytes = bytes + #events[i]
    if bytes > LARGE_BYTES then return { unpack(events, 1, i) }, true end
  end
  return events, #events == MAX_EVENTS
end

local function result_or_size(id)
  local start = call('GETRANGE', RESULT .. id, '0', ONE_PAST_SMALL)
  if #start > LARGE_BYTES then return call('STRLEN', RESULT .. id) end
  return start ~= '' and start
end

-- As much of `current` as a reader needs.
local function glance(query)
  local id, key = query.id, RECORD .. query.id
  local f = call('HMGET', key, 'state', 'queue', 'deadline', 'watchers', 'lane', 'fingerprint', 'owner', 'serial',
    'seam')
  if is_foreign(query, f[5]) then return nil end
  if is_past(f[3]) then return current(id) end
  return f[1] and {
    id = id, key = key, state = f[1], queue = f[2], deadline = f[3], watchers = f[4], fingerprint = f[6], owner = f[7],
    serial = f[8], seam = f[9],
  }
end

local function snapshot_of(record, state, again, result, events)
  local claim = record.serial and record.owner .. ' ' .. record.serial
  return { state, record.queue, again, result, events, record.fingerprint, claim, record.seam }
end

local function read(query)
  local record = glance(query)
  if not record then return {} end
  local events, more = {}, false
  if query.offset then
    events, more = events_after(record.id, query.offset)
    -- The offset counts too, since a failover can lose the mark of an earlier read.
    if query.offset + #events > 0 and is_open(record) then call('HSETNX', record.key, 'shown', '1') end
  end
  if more then return snapshot_of(record, 'running', 0, false, events) end
  if not is_open(record) then return snapshot_of(record, record.state, -1, result_or_size(record.id), events) end
  local again = record.deadline and record.deadline - now or -1
  if query.watcher and not watch(record, query.watcher) and (again < 0 or again > POLL_MS) then again = POLL_MS end
  return snapshot_of(record, record.state, again, false, events)
end

local snapshots, bytes = {}, 0
for i, query in ipairs(args) do
  if bytes < MAX_REPLY_BYTES then
    local snapshot = read(query)
    if type(snapshot[4]) == 'string' then bytes = bytes + #snapshot[4] end
    for _, event in ipairs(snapshot[5] or {}) do bytes = bytes + #event end
    snapshots[i] = snapshot
  else
    snapshots[i] = 0
  end
end
return flush(snapshots)
