-- Store what a worker has to say of the requests that it holds. Sending the same call again changes nothing.
-- In:  {owner, updates: [{id, serial, ...}]}, and then for each update its events, and its result unless that is
--      an `upload`. An update's other fields are those of `Update` in store/claims.py, where they are set.
-- Out: each request's state, or "lost" if it is open but this claim no longer counts.

#include prelude
#include flush
#include leases

local next_value = 2

-- The places in ARGV of the next so many values.
local function take_values(count)
  next_value = next_value + count
  return next_value - count, next_value - 1
end

-- Returns false if Redis has lost some of the events before these.
local function append_events(record, update, first, last)
  local stream = $STREAM .. record.id
  local stored = call('LLEN', stream)
  if stored < update.offset then
    record.seam = math.min(stored, record.seam or stored)
    save(record)
    return false
  end
  for i = first + stored - update.offset, last do call('RPUSH', stream, ARGV[i]) end
  record.fingerprint, record.replid = update.fingerprint, record.replid or replid()
  notify(record, 'running')
  return true
end

-- The tokens so far are kept in the record, so that they count whoever ends it.
local function note_work(record, update)
  if update.prompt then
    record.prompt, record.completion, record.cached = update.prompt, update.completion, update.cached
  end
  record.work = update.work
end

-- A request that was ended over its worker's head has used tokens all the same.
local function count_late(record, update)
  if record.work or not update.work or record.owner ~= args.owner or record.serial ~= update.serial then return end
  local function more(field) return math.max(0, (update[field] or 0) - (record[field] or 0)) end
  count_tokens(line_named(record.line), more('prompt'), more('completion'), more('cached'))
  note_work(record, update)
  save(record)
end

local function begin_again(record)
  call('UNLINK', $STREAM .. record.id)
  record.fingerprint, record.prompt, record.completion, record.cached = nil, nil, nil, nil
  record.seam = record.seam and 0
  requeue(record)
end

-- Move a request to the back of another queue.
local function pass_on(record, queue)
  local entry = entry_of(record)
  local from = set_state(record, nil)
  local to = line_of(queue, from.lane, from.tenant)
  leave(from, record)
  enter(to, record)
  push_back(to, entry)
end

local function delay(record, update)
  local queue = set_state(record, 'delayed').queue
  record.arrived, record.deadline = update.eta, update.deadline
  set_timer(queue, 'wake ' .. record.id, update.eta)
  if update.deadline then set_timer(queue, 'expire ' .. record.id, update.deadline) end
  save(record)
end

-- By line, the items that were finished.
local drained = counts()

local function conclude(record, update, result)
  local line = line_named(record.line)
  if update.unreadable then dead_letter(line.queue, record.id, 'unreadable', update.unreadable, message_of(record)) end
  record.error = update.error
  finish(record, update.state, result, update.callbacks and record.life == 'stock')
  drained[line] = drained[line] + record.items
end

local function apply(update)
  local first_event, last_event = take_values(update.events or 0)
  local result = update.upload and { upload = update.upload } or update.state and ARGV[take_values(1)]
  local record = current(update.id)
  if not record then return 'lost' end
  if not OPEN[record.state] then
    count_late(record, update)
    return record.state
  end
  if not is_claimed_by(record, args.owner, update.serial) then return 'lost' end
  if update.upload and call('EXISTS', update.upload) == 0 then return 'lost' end

  if update.begin_again and not record.shown then
    begin_again(record)
    return 'queued'
  end
  if update.events and not append_events(record, update, first_event, last_event) then return 'lost' end
  if update.pass_to and call('ZSCORE', $QUEUES, update.pass_to) then
    pass_on(record, update.pass_to)
    return 'queued'
  end
  if update.eta then
    delay(record, update)
    return 'queued'
  end
  note_work(record, update)
  if update.state then
    conclude(record, update, result)
  else
    record.alone = record.alone or update.alone
    save(record)
  end
  return record.state
end

local ids, verdicts = {}, {}
for i, update in ipairs(args.updates) do ids[i] = update.id end
preload(ids)
for i, update in ipairs(args.updates) do
  verdicts[i] = apply(update)
  if update.upload then call('UNLINK', update.upload) end -- unless it has become the result
end
for line, items in pairs(drained) do
  tally_recent(line.queue, 'drained:' .. text(line.lane), items)
  call('HSETNX', recent_key(line.queue, 0), 'first_drained', text(now))
end
return flush(verdicts)
