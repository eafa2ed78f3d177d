-- Read requests, and have a watcher told of their changes from now on.
-- In:  [{id, tenant?, watcher?, offset?}]. With `offset`, the events after that many are read too.
-- Out: for each, [record, when to look again, result, events]; [] if it is unknown; or 0 if the reply had grown too
--      large by then, and it must be asked for again.
--      To look again in 0 ms means that more events are stored, and nil that a notice will come.
--      A large result is given as its size, and is left for a download.

#include prelude
#include flush

local MAX_WATCHERS_BYTES, MAX_EVENTS, MAX_REPLY_BYTES, POLL_MS = 1024, 1000, 512 * 1024, 500

local reply_bytes = 0

-- Returns false if the request has too many watchers for another.
local function watch(record, watcher)
  local watchers = record.watchers or ''
  if string.find(watchers, watcher, 1, true) then return true end
  if #watchers > MAX_WATCHERS_BYTES then return false end
  record.watchers = watchers .. ' ' .. watcher
  save(record)
  return true
end

-- The next events, and whether more are stored.
local function events_after(record, offset)
  local events, bytes = call('LRANGE', $STREAM .. record.id, offset, offset + MAX_EVENTS - 1), 0
  -- The offset counts too, since a failover can lose the mark of an earlier read.
  if offset + #events > 0 and OPEN[record.state] and not record.shown then
    record.shown = true
    save(record)
  end
  for i, event in ipairs(events) do
    bytes, reply_bytes = bytes + #event, reply_bytes + #event
    if bytes > $LARGE_BYTES and i < #events then return { unpack(events, 1, i) }, true end
  end
  return events, #events == MAX_EVENTS
end

local function result_or_size(id)
  local size = call('STRLEN', $RESULT .. id)
  if size > $LARGE_BYTES then return size end
  reply_bytes = reply_bytes + size
  return call('GET', $RESULT .. id)
end

local function read(query)
  local record = current_for(query)
  if not record then return {} end
  local events, has_more = {}, false
  if query.offset then events, has_more = events_after(record, query.offset) end
  if has_more then return { packed[query.id], 0, false, events } end
  if not OPEN[record.state] then return { packed[query.id], false, result_or_size(query.id), events } end
  local again = record.deadline and record.deadline - now or false
  if query.watcher and not watch(record, query.watcher) then again = math.min(again or POLL_MS, POLL_MS) end
  return { packed[query.id], again, false, events }
end

local snapshots = {}
for i, query in ipairs(args) do snapshots[i] = reply_bytes < MAX_REPLY_BYTES and read(query) or 0 end
return flush(snapshots)
