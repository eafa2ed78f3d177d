-- Most of a request's cost lies in the calls that are made for it alone. So writes that can wait are gathered here,
-- and `flush` makes one call of each kind.

local RECENT_MS, RECENT_TTL_MS = 5000, '120000'

-- Returns the last reply. Lua cannot pass more than a few thousand arguments at once.
local function call_in_parts(command, key, arguments)
  local reply
  for first = 1, #arguments, 1000 do
    local last = math.min(first + 999, #arguments)
    if key then
      reply = call(command, key, unpack(arguments, first, last))
    else
      reply = call(command, unpack(arguments, first, last))
    end
  end
  return reply
end

-- By command and key, the arguments so far.
local gathered = {}

local function gather(command, key, first, second)
  local arguments = branch(branch(gathered, command), key)
  local count = #arguments
  arguments[count + 1], arguments[count + 2] = first, second
end

-- By key and field, what to add to hashes.
local tallies, short_lived = {}, {}

local function tally(key, field, amount)
  local fields = branch(tallies, key)
  fields[field] = (fields[field] or 0) + amount
end

local function tally_total(queue, field, amount) tally(queue_key(name_queue(queue), 'totals'), field, amount) end

-- The key of the present five seconds, or of so many periods `ago`.
local function recent_key(queue, ago)
  return queue_key(name_queue(queue), 'recent:' .. text(math.floor(now / RECENT_MS) - ago))
end

local function tally_recent(queue, field, amount)
  local key = recent_key(queue, 0)
  short_lived[key] = true
  tally(key, field, amount)
end

local function write_gathered()
  for command, by_key in pairs(gathered) do
    for key, arguments in pairs(by_key) do call_in_parts(command, key, arguments) end
  end
  for key, fields in pairs(tallies) do
    for field, amount in pairs(fields) do
      local is_new = amount ~= 0 and call('HINCRBY', key, field, text(amount)) == amount
      if is_new and short_lived[key] then call('PEXPIRE', key, RECENT_TTL_MS) end
    end
  end
end
