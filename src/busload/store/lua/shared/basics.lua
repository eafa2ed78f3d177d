-- What every script starts with. Times are milliseconds on Redis's clock.
-- A script takes its arguments as JSON in ARGV[1], and messages or results as they are in ARGV[2...].
-- The names of keys come from store/keys.py.
--
-- Most of a request's cost lies in the calls that are made for it alone. So whatever can wait is gathered, and `flush`
-- writes it once for all. Numbers that are only passed on stay text, since Redis is slow to format one.

local LANES = 4
local BUCKET_MS, BUCKET_TTL_MS = 5000, '120000'
-- How long a record outlives a result that was dropped, to catch late repeats.
local BARE_RECORD_MS = '60000'

local function pinned_queue(queue, fingerprint) return queue .. PIN_SEPARATOR .. fingerprint end

-- The queue itself, unless it is a pinned one.
local function model_queue(queue)
  local at = string.find(queue, PIN_SEPARATOR, 1, true)
  return at and string.sub(queue, 1, at - 1) or queue
end

local function recent_key(queue, bucket) return RECENT .. model_queue(queue) .. ':' .. bucket end

local call = redis.call
local args = cjson.decode(ARGV[1])
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local bucket = math.floor(now / BUCKET_MS)

local function text(number) return string.format('%d', number) end

-- `tree[key]`, which is made an empty table if it is not there.
local function branch(tree, key)
  local found = tree[key] or {}
  tree[key] = found
  return found
end

-- By command and key, the arguments of commands that take many.
local gathered = {}

local function gather(command, key, first, second)
  local arguments = branch(branch(gathered, command), key)
  local count = #arguments
  arguments[count + 1], arguments[count + 2] = first, second
end

-- Returns the last reply. Lua cannot pass more than some thousand arguments at once.
local function call_with_all(command, key, arguments)
  local reply
  for first = 1, #arguments, 1000 do
    reply = call(command, key, unpack(arguments, first, math.min(first + 999, #arguments)))
  end
  return reply
end

local function write_gathered()
  for command, by_key in pairs(gathered) do
    for key, arguments in pairs(by_key) do call_with_all(command, key, arguments) end
    gathered[command] = nil
  end
end

-- By key and field, what to add to hashes.
local tallies, short_lived = {}, {}

local function tally(key, field, amount)
  if amount == 0 then return end
  local fields = branch(tallies, key)
  fields[field] = (fields[field] or 0) + amount
end

local function tally_recent(queue, field, amount)
  local key = recent_key(queue, bucket)
  short_lived[key] = true
  tally(key, field, amount)
end

local function write_tallies()
  for key, fields in pairs(tallies) do
    for field, amount in pairs(fields) do
      if amount ~= 0 then call('HINCRBY', key, field, text(amount)) end
    end
    if short_lived[key] then call('PEXPIRE', key, BUCKET_TTL_MS) end
    tallies[key] = nil
  end
end

local function registry_entry(queue)
  return call('HGET', MODELS, queue) or call('HGET', LATER_MODELS, queue) or call('HGET', VERSIONS, queue)
end

local function registry_entries()
  local entries = {}
  for _, key in ipairs({ MODELS, LATER_MODELS }) do
    local fields = call('HGETALL', key)
    for i = 1, #fields, 2 do entries[fields[i]] = fields[i + 1] end
  end
  return entries
end

-- Note that somebody who keeps calling has reached Redis, and return since when that has been so without a gap.
-- A gap may have been an outage, which no uptime shows after a failover or a partition.
local function attend(gap_ms)
  local since = math.min(call('GET', ATTENDED) or now, now) -- a new primary's clock may be behind
  call('SET', ATTENDED, text(since), 'PX', text(math.min(gap_ms or math.huge, 5000)))
  return since
end

local function live_workers()
  local workers = {}
  for _, owner in ipairs(call('ZRANGE', LEASES, now, '+inf', 'BYSCORE')) do
    local described = call('HGET', WORKERS, owner)
    if described then workers[owner] = cjson.decode(described) end
  end
  return workers
end
