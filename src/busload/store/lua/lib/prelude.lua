-- What every script starts with. It takes its arguments as JSON in ARGV[1], and messages or results as they are in
-- ARGV[2...]. Each $ constant comes from store/scripts.py. Times are Redis's, in milliseconds.

local call = redis.call

local format = call('MGET', $FORMAT)[1]
if format ~= $THIS_FORMAT then
  if call('EXISTS', $FORMAT, unpack($OLD_KEYS)) > 0 then return redis.error_reply('FORMAT ' .. (format or 'old')) end
  call('SET', $FORMAT, $THIS_FORMAT)
end

local args = cjson.decode(ARGV[1])
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Redis is slow to turn a number into an argument, and most numbers come many times.
local texts = {}

local function text(number)
  texts[number] = texts[number] or string.format('%d', number)
  return texts[number]
end

-- `tree[key]`, which is made an empty table if it is not there.
local function branch(tree, key)
  local found = tree[key] or {}
  tree[key] = found
  return found
end

local ZEROS = { __index = function() return 0 end }

-- A table in which a missing count is 0.
local function counts(given) return setmetatable(given or {}, ZEROS) end

local function queue_key(queue, part) return 'busload:{' .. queue .. '}:' .. part end
local function blob_key(id, number) return $BLOB .. number .. ':' .. id end
local function name_queue(queue) return string.match(queue, '^(.*)' .. $PIN_SEPARATOR) or queue end

local function is_stale(generation) return call('HGET', $CATALOG, $GENERATION) ~= generation end
