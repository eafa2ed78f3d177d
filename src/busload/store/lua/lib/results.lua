-- Storing and dropping what a final request leaves: its result, its events and the message that it retains.
--
-- Kept bytes are charged to the line's account. They expire with no script to see it, so they are also counted by
-- the period in which they will, and a timer takes each period off the account.

#include lines
#include timers

local PERIODS_PER_TTL, RECORD_BYTES, MAX_PUBLISH_BYTES = 32, 768, 16 * 1024 * 1024

-- What Redis's allocator takes for a value: it has four sizes to each doubling.
local function allocated(bytes)
  local step = 2 ^ (select(2, math.frexp(bytes)) - 3)
  return math.ceil(bytes / step) * step
end

local function charge_kept(line, period, bytes)
  line.account.kept = line.account.kept + bytes
  line.newly_kept[period] = line.newly_kept[period] + bytes
end

local function write_kept(line)
  for period, bytes in pairs(line.newly_kept) do
    local field = text(period) .. ' ' .. line.name
    if call('HINCRBY', queue_key(line.queue, 'kept'), field, text(bytes)) == bytes then
      set_timer(line.queue, 'unkeep ' .. field, period)
    end
  end
end

local function drop_blobs(record)
  for number = 1, record.blobs or 0 do call('UNLINK', blob_key(record.id, number)) end
  record.blobs, record.retains = nil, nil
end

-- `result` is the value itself, or {upload = its key}. Returns its size.
local function write_result(record, result, expires)
  local key = $RESULT .. record.id
  if not result.upload then
    call('SET', key, result, 'PXAT', expires)
    if record.life ~= 'call' then call('PUBLISH', key, result) end
    return #result
  end
  call('RENAME', result.upload, key)
  call('PEXPIREAT', key, expires)
  -- Lua hashes each byte that enters it, so this is read back only if a Celery caller may be waiting.
  -- If this user may not ask, one may be.
  local size = call('STRLEN', key)
  if size <= MAX_PUBLISH_BYTES and redis.pcall('PUBSUB', 'NUMSUB', key)[2] ~= 0 then
    call('PUBLISH', key, call('GET', key))
  end
  return size
end

-- Have the rest expire along with the result. Returns about how many bytes it takes.
local function keep_with_result(record, expires)
  local bytes, stream = 0, record.fingerprint and $STREAM .. record.id
  if stream and call('PEXPIREAT', stream, expires) == 1 then
    bytes = call('LLEN', stream) * #call('LINDEX', stream, 0) -- a stream's events are much alike
  end
  for number = 1, record.retains and record.blobs or 0 do
    call('PEXPIREAT', blob_key(record.id, number), expires)
    bytes = bytes + allocated(call('STRLEN', blob_key(record.id, number)))
  end
  return bytes
end

-- A result of this size has been stored.
local function keep_result(line, record, size)
  local other_bytes = keep_with_result(record, text(record.expires))
  if record.life == 'kept' then
    local width = math.ceil(record.ttl / PERIODS_PER_TTL)
    record.period = math.ceil(record.expires / width) * width
    record.kept = math.ceil(allocated(size)) + other_bytes + RECORD_BYTES
    charge_kept(line, record.period, record.kept)
  end
end

local function store_result(line, record, result)
  keep_result(line, record, write_result(record, result, text(record.expires)))
end

local function drop_result(record)
  call('UNLINK', $RESULT .. record.id, $STREAM .. record.id)
  if record.retains then drop_blobs(record) end
  if record.kept and record.period > now then charge_kept(line_named(record.line), record.period, -record.kept) end
  record.kept, record.period = nil, nil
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
