-- A request's record, and the changes of state that several scripts make.

local MAX_PUBLISH_BYTES = 16 * 1024 * 1024

-- By a record's `watchers`, the news of each request: its state, or the size of a small result that it succeeded with.
local notices = {}

local function notify(record, news)
  if record.watchers then branch(notices, record.watchers)[record.id] = news end
end

-- Write all that was gathered.
local function flush(reply)
  write_gathered()
  write_lists()
  write_accounts()
  write_allowances()
  write_kept()
  tidy_after_withdrawing()
  for watchers, news in pairs(notices) do
    for channel in string.gmatch(watchers, '%S+') do call('PUBLISH', channel, cjson.encode(news)) end
    notices[watchers] = nil
  end
  return reply
end

-- A name for this Redis's history, which a restart or a failover changes. Nil if INFO is denied.
local replication_info

local function replid()
  replication_info = replication_info or redis.pcall('INFO', 'replication')
  return type(replication_info) == 'string' and string.match(replication_info, 'master_replid:(%x+)') or nil
end

-- A record's fields, besides its `state`, `items`, `arrived`, `deadline`, `deaths`, `watchers` and `ttl`:
--   queue, lane     its list
--   message         until it is final, so that the message can be put back or taken out of line
--   digest, bytes   the body's hash, and what it is charged. A stock Celery request has neither
--   tokens          its producer's estimate, where tenants exist
--   owner, serial   the one claim that may settle it
--   fingerprint     of the model that its events came from, once it has any
--   shown           set once a client has read one of those
--   replid          of the Redis on which a generation began
--   seam            how many events it had when it was first taken up again after Redis may have lost some
--   used            a generation's prompt, completion and cached tokens so far, in JSON
--   kept            'due' if its result will count towards its lane's limit, and later the receipt
--   retained        a copy of the message, which goes with the result
--   size            if the message and its copy are only a stub, and the record holds the real one in pieces
--   ending          how it ended, in the format of store/history.py
local function load(id)
  local key = RECORD .. id
  local f = call('HMGET', key, 'state', 'queue', 'lane', 'items', 'bytes', 'tokens', 'arrived', 'deadline', 'deaths',
    'owner', 'serial', 'watchers', 'ttl', 'fingerprint', 'kept', 'retained_bytes', 'size', 'seam', 'used', 'replid')
  return f[1] and {
    id = id, key = key, state = f[1], queue = f[2], list = f[2] and list_of(f[2], f[3]), items = f[4], bytes = f[5],
    tokens = f[6], arrived = f[7], deadline = f[8], deaths = f[9], owner = f[10], serial = f[11], watchers = f[12],
    ttl = f[13], fingerprint = f[14], kept = f[15], retained_bytes = f[16], size = f[17], seam = f[18], used = f[19],
    replid = f[20],
  }
end

local function message_of(record) return call('HGET', record.key, 'message') end

-- A message that was uploaded in pieces, or nil.
local function joined_pieces(id)
  local pieces = {}
  for number = 0, math.huge do
    local piece = call('HGET', RECORD .. id, PIECE .. number)
    if not piece then return number > 0 and table.concat(pieces) or nil end
    pieces[number + 1] = piece
  end
end

local function whole_message_of(record) return joined_pieces(record.id) or message_of(record) end

local function drop_pieces(id)
  local number = 0
  while call('HDEL', RECORD .. id, PIECE .. number) == 1 do number = number + 1 end
end

-- Inside a script, a request can also be 'popped': out of its lane, and not yet anywhere else.
local OPEN = { queued = true, popped = true, running = true }
local function is_open(record) return OPEN[record.state] end
local function is_past(deadline) return deadline and tonumber(deadline) <= now end
local function is_overdue(record) return is_past(record.deadline) and is_open(record) end

-- Whether this is the one claim that may read or settle the request.
local function is_claimed_by(record, owner, serial)
  return record.state == 'running' and record.owner == owner and record.serial == serial
end

local function count_listed(record, change)
  if record.bytes then record.list.listed = record.list.listed + change end
end

-- Take a running request from under its lease.
local function let_go(record)
  gather('SREM', HELD .. record.owner, record.id)
  local account = account_of(record.list)
  account.claimed = account.claimed + estimate_for(record)
end

-- Put a request at the front of its own list.
local function put_back(record)
  if record.state == 'running' then let_go(record) end
  call('HSET', record.key, 'state', 'queued')
  count_listed(record, 1)
  if call('RPUSH', record.list.key, message_of(record)) == 1 then announce(record.list) end
end

-- The records under a lease, or those of some `ids`, in the order in which to put them back: youngest first.
local function held_by(owner, ids)
  local records = {}
  for _, id in ipairs(ids or call('SMEMBERS', HELD .. owner)) do
    local record = load(id)
    if record and record.state == 'running' and record.owner == owner then
      records[#records + 1] = record
    else
      call('SREM', HELD .. owner, id)
    end
  end
  table.sort(records, function(a, b) return tonumber(a.arrived) > tonumber(b.arrived) end)
  return records
end

-- Store a result and publish it. With `uploaded`, it is in the request's upload. Returns its size, events included.
local function store_result(record, expiry, result, uploaded)
  local key, size = RESULT .. record.id, uploaded or #result
  if uploaded then
    call('RENAME', UPLOAD .. record.id, key)
    call('PEXPIREAT', key, expiry.at)
  else
    call('SET', key, result, 'PXAT', expiry.at)
  end
  -- Lua hashes each byte that enters it, so an upload is read back only if a Celery caller may be waiting.
  -- If this user may not ask, one may be.
  local is_awaited = not uploaded or redis.pcall('PUBSUB', 'NUMSUB', key)[2] ~= 0
  if is_awaited and size <= MAX_PUBLISH_BYTES then call('PUBLISH', key, uploaded and call('GET', key) or result) end
  local stream = record.fingerprint and STREAM .. record.id
  if not stream or call('PEXPIREAT', stream, expiry.at) == 0 then return size end
  return size + call('LLEN', stream) * #(call('LINDEX', stream, 0) or '') -- a stream's events are much alike
end

-- Store a final state, publish it, count it, and give the quota back. With `canvas`, the record keeps the message and
-- a copy of the result until a worker has sent the callbacks.
local function finish(record, state, ending, result, canvas, uploaded)
  local id, key, list, in_list = record.id, record.key, record.list, false
  if record.state == 'running' then
    let_go(record)
  elseif record.state == 'queued' and call('ZREM', DELAYED, id) == 0 then
    in_list = withdraw(record, message_of(record))
    count_listed(record, -1)
  end
  if record.deadline then gather('ZREM', DEADLINES, id) end
  if record.size and not record.retained_bytes then drop_pieces(id) end
  if record.bytes then list.items, list.bytes = list.items - record.items, list.bytes - record.bytes end
  local account = account_of(list)
  account.ended[state] = (account.ended[state] or 0) + 1
  account.allowed = account.allowed + (record.tokens or 0)
  if record.used then count_tokens(list, unpack(cjson.decode(record.used))) end

  local expiry = expiry_after(record.ttl)
  local size = store_result(record, expiry, result, uploaded)
  if canvas then
    call('HSET', key, 'state', state, 'ending', ending, 'result', uploaded and call('GET', RESULT .. id) or result)
    call('ZADD', OUTBOX, now, id)
  elseif record.kept == 'due' then
    local receipt = count_result(list, expiry, size + (record.retained_bytes or 0))
    call('HSET', key, 'state', state, 'ending', ending, 'message', '', 'kept', receipt)
  else
    call('HSET', key, 'state', state, 'ending', ending, 'message', '')
  end
  if not (canvas or in_list) then call('PEXPIREAT', key, expiry.at) end
  record.state = state
  notify(record, state == 'succeeded' and not uploaded and #result or state)
end

-- The same shape as `encode_failure` in wire/results.py.
local function failure(id, state, code, message)
  local failed = state == 'failed'
  local exception = {
    exc_module = failed and 'builtins' or 'celery.exceptions',
    exc_type = failed and 'RuntimeError' or 'TaskRevokedError',
    exc_message = { code .. ': ' .. message },
    error = { code = code, message = message },
  }
  return string.format(
    '{"status":"%s","result":%s,"traceback":null,"children":[],"date_done":null,"task_id":%s,"busload":1}',
    failed and 'FAILURE' or 'REVOKED', cjson.encode(exception), cjson.encode(id))
end

-- End a request over its worker's head. Only a worker can read a stock message's callbacks, so it may have some.
local function abort(record, state, code, message)
  if record.state == 'running' then call('PUBLISH', WORK .. model_queue(record.queue), record.id) end
  finish(record, state, text(now) .. ' ' .. code, failure(record.id, state, code, message), not record.bytes)
end

local CANCELLED = 'the request was cancelled'
local function cancel(record) abort(record, 'cancelled', 'cancelled', CANCELLED) end
local function expire(record) abort(record, 'expired', 'expired', 'the request was not done by its deadline') end

-- `load`, for those who must not see an overdue request as open.
local function current(id)
  local record = load(id)
  if record and is_overdue(record) then expire(record) end
  return record
end

local function expire_overdue()
  local overdue = call('ZRANGE', DEADLINES, '-inf', text(now), 'BYSCORE', 'LIMIT', '0', '1000')
  for _, id in ipairs(overdue) do
    if not current(id) then call('ZREM', DEADLINES, id) end
  end
  if #overdue > 0 then flush() end
end

-- Count a death against a request. The third makes it a dead letter, with the reason `why`.
local function survives_blame(record, why)
  if call('HINCRBY', record.key, 'deaths', 1) < 3 then return true end
  dead_letter(record.queue, record.id, 'poison', why, whole_message_of(record))
  abort(record, 'failed', 'poison', why)
  return false
end
