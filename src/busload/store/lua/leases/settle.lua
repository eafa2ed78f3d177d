-- Store what a worker has to say of the requests it holds. Sending the same call again changes nothing.
-- In:  {queue, owner, fingerprint, id, serial, state, ending, tokens, more}. From `id` on, each is a column with that
--      part of every update, or false. `tokens` has three for each: prompt, completion and cached, so far.
--      `more` is {events?, offset?, at?, canvas?, dead?, eta?, deadline?, pinned?, begin_again?}, and is false only
--      for a small message with no events, of the `queue` itself and not of a pinned one.
--      Then, for each update in turn, its `events` events, and its result if it has a final `state`.
--      A large result comes in pieces, each `at` its place in the whole, and only the last with the `state`.
--      `offset` is how many events are stored already. `eta` sets the request aside until then.
--      A request that is `pinned` to another version is passed on to it, and gets its `state` only if there is none.
--      With `begin_again`, a generation that nobody has seen loses its events and goes back in line instead.
-- Out: each request's state, or "lost" if it is open but this claim no longer counts.

local UPLOAD_TTL_MS = 600000
local NOTHING = {}

local next_value = 2
local function values(count)
  next_value = next_value + count
  return next_value - count, next_value - 1
end

local function append(record, offset, first, last)
  local stream = STREAM .. record.id
  local stored = call('LLEN', stream)
  if stored < offset then -- Redis has lost events
    call('HSET', record.key, 'seam', math.min(stored, record.seam or stored))
    return false
  end
  if stored == 0 then
    call('HSET', record.key, 'fingerprint', args.fingerprint)
    if not record.replid and replid() then call('HSET', record.key, 'replid', replid()) end -- it was not admitted
  end
  for i = first + stored - offset, last do call('RPUSH', stream, ARGV[i]) end
  record.fingerprint = args.fingerprint
  notify(record, 'running')
  return true
end

-- Returns the size of the upload so far, or nil if Redis has lost its earlier pieces.
local function upload(record, at, piece)
  local key = UPLOAD .. record.id
  if at == 0 then call('UNLINK', key) elseif call('STRLEN', key) < at then return nil end
  local size = call('SETRANGE', key, at, piece)
  call('PEXPIRE', key, UPLOAD_TTL_MS)
  return size
end

local function set_aside(record, more)
  let_go(record)
  call('HSET', record.key, 'state', 'queued', 'arrived', more.eta)
  call('ZADD', DELAYED, more.eta, record.id)
  if more.deadline then
    call('HSET', record.key, 'deadline', more.deadline)
    call('ZADD', DEADLINES, more.deadline, record.id)
  end
end

local function begin_again(record)
  call('UNLINK', STREAM .. record.id)
  call('HDEL', record.key, 'fingerprint', 'used')
  if record.seam then call('HSET', record.key, 'seam', 0) end
  put_back(record)
end

local function tokens_of(i) return unpack(args.tokens, 3 * i - 2, 3 * i) end

-- Kept with a generation's events, so that whoever ends it can count them. A worker that could not take it up knows of none.
local function note_used(record, i)
  local prompt, completion, cached = tokens_of(i)
  if prompt + completion == 0 then return end
  record.used = cjson.encode({ prompt, completion, cached })
  call('HSET', record.key, 'used', record.used)
end

-- A request that was ended over its worker's head has used tokens all the same. Its ending has only its first two
-- words until its last worker adds the rest, so they are counted once.
local function count_late(record, i)
  if record.owner ~= args.owner or record.serial ~= args.serial[i] then return end
  local ending = call('HGET', record.key, 'ending') or text(now) .. ' ' .. record.state
  if not string.find(ending, '^%S+ %S+$') then return end
  call('HSET', record.key, 'ending', ending .. string.match(args.ending[i], '^%S+ %S+(.*)'))
  local counted, late = cjson.decode(record.used or '[0,0,0]'), { tokens_of(i) }
  for n = 1, 3 do late[n] = math.max(late[n] - counted[n], 0) end
  count_tokens(record.list, unpack(late))
  if record.used then note_used(record, i) end
end

-- `current`, for an update with nothing `more` to it. Such a request has few fields, and one table serves for all.
local plain = { queue = args.queue }

local function plain_record(id)
  local key = RECORD .. id
  local f = call('HMGET', key, 'state', 'owner', 'serial', 'deadline', 'lane', 'items', 'bytes', 'tokens', 'watchers',
    'ttl', 'kept', 'retained_bytes')
  if f[1] ~= 'running' or f[2] ~= args.owner or is_past(f[4]) then return current(id) end
  plain.id, plain.key, plain.state, plain.owner, plain.serial, plain.deadline = id, key, f[1], f[2], f[3], f[4]
  plain.list, plain.items, plain.bytes, plain.tokens = list_of(args.queue, f[5]), f[6], f[7], f[8]
  plain.watchers, plain.ttl, plain.kept, plain.retained_bytes = f[9], f[10], f[11], f[12]
  return plain
end

-- By list, the items that were finished.
local drained = {}

local function apply(i)
  local state, more = args.state[i], args.more[i] or NOTHING
  local first, last = values(more.events or 0)
  local result = (state or more.at) and ARGV[values(1)]
  local record = (more == NOTHING and plain_record or current)(args.id[i])
  if not record then return 'lost' end
  if not is_open(record) then
    if more.at then call('UNLINK', UPLOAD .. record.id) end
    if args.ending[i] then count_late(record, i) end
    return record.state
  end
  if not is_claimed_by(record, args.owner, args.serial[i]) then return 'lost' end

  if more.begin_again and call('HEXISTS', record.key, 'shown') == 0 then
    begin_again(record)
    return 'queued'
  end
  if more.events and not append(record, more.offset, first, last) then return 'lost' end
  if more.events then note_used(record, i) end
  if more.pinned and pass_on(record, more.pinned) then return 'queued' end
  if more.eta then
    set_aside(record, more)
    return 'queued'
  end
  local uploaded = more.at and upload(record, more.at, result)
  if more.at and not uploaded then return 'lost' end
  if state then
    if more.dead then dead_letter(record.queue, record.id, 'unreadable', more.dead, whole_message_of(record)) end
    finish(record, state, args.ending[i], result, more.canvas, uploaded)
    if not record.used then count_tokens(record.list, tokens_of(i)) end
    drained[record.list] = (drained[record.list] or 0) + record.items
  end
  return record.state
end

local states = {}
for i = 1, #args.id do states[i] = apply(i) end
for list, items in pairs(drained) do
  tally_recent(list.queue, 'drained:' .. list.lane, items)
  call('HSETNX', recent_key(list.queue, bucket), 'first_drained', text(now))
end
return flush(states)
