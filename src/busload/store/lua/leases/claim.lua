-- Take messages from the front of each lane, under a lease. Tenants take turns, as in shared/shares.lua.
-- In:  {queue, version, owner, serial, lease, ttl, reserved: id or false, room: [items wanted from each lane],
--      passing: [for each lane, {tenant: true} for those to take nothing from], fingerprint: or false}
--      With a `fingerprint`, the reply is nil unless that version is current.
--      `busy` says that the worker also holds requests under another lease.
-- Out: [{now, shared, left, lines: [{lane, tenant, weight, generation?, backlog}], reserved?: {id, lane}, alone?,
--      streamed: [id]},
--      and then for each claim: id, its place among the lines, items, arrived, deadline or nil, message].
--      A large message is given as its size, and is left for `Lease.fetch`.
--      `left` is about how many messages each lane has for this worker, withdrawn ones too. Of a named tenant's, it
--      counts one. `shared` says that tenants exist, and `backlog` that this one has more in line.
--
-- A request that was in hand at two deaths must run alone. The first busy worker to meet it reserves it: the request
-- waits among the delayed, out of the others' way, until that worker's hand is empty. Each claim extends the
-- reservation by a lease, after which a renewal puts the request back in line.

local DEATHS_TO_RUN_ALONE, MAX_MESSAGES, MAX_BYTES = 2, 4096, 32 * 1024 * 1024
local MAX_REPLY_BYTES, MAX_PAGE = 1024 * 1024, 64
local queue, owner, serial, quota, hand = args.queue, args.owner, args.serial, QUOTA .. args.queue, HELD .. args.owner
local summary, reply = { now = now, left = {}, lines = {}, streamed = {} }, { '' }
local turn, popped, bytes, reply_bytes, blocked = tonumber(serial), 0, 0, 0, {}

local queues_version, has_named, is_current =
  unpack(call('HMGET', quota, 'version', 'shared', 'current:' .. (args.fingerprint or '')))
if args.fingerprint and not is_current then return false end
queues_version = tonumber(queues_version) or 1
summary.shared = has_named ~= false or call('EXISTS', TENANTS) == 1

-- A list is read a page at a time, and what was `taken` from it is cut off at the end.

local function remaining(list)
  if not list.length then list.length, list.read, list.taken = call('LLEN', list.key), 0, 0 end
  return list.length - list.taken
end

-- Nothing bounds the size of stock messages, so those are never read ahead.
local function has_stock(list)
  return call('LLEN', list.key) > (tonumber(call('HGET', quota, 'listed:' .. list.number)) or 0)
end

local function front_of(list, room)
  if list.taken == list.read then
    local wanted = list.last_items and math.min(math.ceil(room / list.last_items), MAX_PAGE) or 1
    if wanted > 1 and has_stock(list) then wanted = 1 end
    list.page = call('LRANGE', list.key, text(-list.read - wanted), text(-list.read - 1))
    list.read = list.read + #list.page
  end
  return list.page[list.read - list.taken]
end

-- The usual case, for which a few fields will do: an admitted request that waits, and has come to no harm.
local function unharmed(list, message)
  local id = string.match(message, ID_PATTERN)
  if not id then return nil end
  local key = RECORD .. id
  local f = call('HMGET', key, 'state', 'bytes', 'deaths', 'deadline', 'items', 'tokens', 'arrived', 'size', 'replid')
  if f[1] ~= 'queued' or not f[2] or f[3] or is_past(f[4]) then return nil end
  list.listed = list.listed - 1
  return {
    id = id, key = key, list = list, deadline = f[4], items = f[5], tokens = f[6], arrived = f[7], size = f[8],
    replid = f[9],
  }
end

-- Reading a large message into a script stalls Redis, so its id and its length have to do.
local function is_message_of(record, message)
  if #message <= LARGE_BYTES then return message_of(record) == message end
  return call('HSTRLEN', record.key, 'message') == #message
end

-- The record of any other message that should run, or nil.
local function examine(list, message)
  local id, items, tenant = identify(message)
  if not id then
    return dead_letter(queue, '', 'unreadable', 'not a Celery v2 message with a printable id', message)
  end
  local record = load(id)
  if not (record and record.state == 'queued') and discard(list, message, id) then return nil end
  if not (record and record.queue) then
    if tenant and tenant ~= tenant_of(list) then return divert(id, list, items, message, args.ttl, tenant) end
    return adopt(id, list, items, message, args.ttl)
  end
  -- Anything else under a known id is a repeat, such as a callback that was sent twice.
  if record.state ~= 'queued' or not is_message_of(record, message) then return nil end
  call('ZREM', DELAYED, id)
  count_listed(record, -1)
  record.state = 'popped'
  if not is_overdue(record) then return record end
  expire(record)
end

local function line_of(list)
  local tenant = tenant_of(list)
  local settings = summary.shared and settings_of(tenant) or { weight = 1 }
  table.insert(summary.lines, {
    lane = list.lane, tenant = tenant, weight = settings.weight, generation = settings.generation, backlog = false,
  })
  list.line = #summary.lines
  return list.line
end

local function take(record, message)
  local id, list, size = record.id, record.list, tonumber(record.size) or #message
  local was_claimed_before = call('HSET', record.key, 'state', 'running', 'owner', owner, 'serial', serial) == 0
  if was_claimed_before and call('EXISTS', STREAM .. id) == 1 then table.insert(summary.streamed, id) end
  -- Even a first claim may follow one that Redis has lost, with its events.
  if record.replid and record.replid ~= replid() then call('HSETNX', record.key, 'seam', call('LLEN', STREAM .. id)) end
  gather('SADD', hand, id)
  local at, small = #reply, size <= LARGE_BYTES
  reply[at + 1], reply[at + 2], reply[at + 3] = id, list.line or line_of(list), record.items
  reply[at + 4], reply[at + 5], reply[at + 6] = record.arrived, record.deadline, small and message or size
  if small then reply_bytes = reply_bytes + size end
end

local function is_busy()
  write_gathered()
  return args.busy or call('EXISTS', hand) == 1
end

local function reserve(record)
  call('ZADD', DELAYED, now + args.lease, record.id)
  summary.reserved = { id = record.id, lane = record.list.lane }
end

-- Returns true if the reserved request was taken.
local function claim_reserved(id)
  local record = current(id)
  if not (record and record.queue == queue and record.state == 'queued' and call('ZSCORE', DELAYED, id)) then
    return false
  end
  if is_busy() then
    reserve(record)
    return false
  end
  call('ZREM', DELAYED, id)
  take(record, message_of(record))
  summary.alone = true
  return true
end

-- A twice-killed request is taken or reserved, and then the claim is over. Or else its lane is blocked.
local function claim_alone(record, list, message, was_busy)
  if not was_busy then
    take(record, message)
    summary.alone = true
  elseif not summary.reserved then
    reserve(record)
  else
    -- One reservation is all that a worker can honour, so this one is left for another.
    list.taken, blocked[list.lane] = list.taken - 1, true
    count_listed(record, 1)
  end
end

-- By lane and name, the lists of a tenant that this worker can read.
local readable = {}

local function lists_in(lane, name)
  local known = branch(readable, lane)
  if not known[name] then
    known[name] = lists_of(queue, lane, number_of(name), math.min(queues_version, args.version))
    for _, list in ipairs(known[name]) do list.tenant = name end
  end
  return known[name]
end

local function waiting_in(lane, name)
  local messages = 0
  for _, list in ipairs(lists_in(lane, name)) do messages = messages + remaining(list) end
  return messages
end

-- A tenant's lists take turns, so that no format version holds up another.
local function next_list(lane, name)
  local own = lists_in(lane, name)
  for _ = 1, #own do
    turn = turn + 1
    local list = own[turn % #own + 1]
    if remaining(list) > 0 then return list end
  end
end

local over = false

-- Deal with the next message of a list. Returns the items and the tokens taken, and whether the lane must be left.
local function claim_from(list, room)
  local message = front_of(list, room)
  list.taken = list.taken + 1
  local record = unharmed(list, message) or examine(list, message)
  popped, bytes = popped + 1, bytes + (record and record.size or #message)
  if record and record.deaths and tonumber(record.deaths) >= DEATHS_TO_RUN_ALONE then
    claim_alone(record, list, message, is_busy())
    over = not blocked[list.lane]
    return 0, summary.alone and estimate_for(record) or 0, true
  end
  if record then take(record, message) end
  over = popped >= MAX_MESSAGES or bytes >= MAX_BYTES or reply_bytes >= MAX_REPLY_BYTES
  if not record then return 0, 0, over end
  list.last_items = tonumber(record.items)
  return list.last_items, estimate_for(record), over
end

local function claim_lane(lane, room, passing)
  local function has_work(name) return waiting_in(lane, name) > 0 end
  local function is_light(name)
    local messages = 0
    for _, list in ipairs(lists_in(lane, name)) do messages = messages + list.length end
    return messages <= FEW_MESSAGES
  end
  local function serve(name, rivals)
    local list = next_list(lane, name)
    if not list then return 0, true end
    local items, tokens, leave = claim_from(list, room / rivals)
    room = room - items
    return tokens, leave or room <= 0
  end

  local shares = shares_key(queue, lane)
  local first_two = has_named and call('ZRANGE', shares, '0', '1') or {}
  local is_contended = #first_two == 2 or (#first_two == 1 and first_two[1] ~= DEFAULT_TENANT)
  if is_contended then
    if has_work(DEFAULT_TENANT) then join(shares, DEFAULT_TENANT) end
    -- A tenant that looks idle may have work of a later version.
    take_turns(shares, {
      has_work = has_work, is_light = is_light, serve = serve, passing = passing,
      may_forget = args.version >= queues_version,
    })
  else
    -- The default tenant has the lane to itself, so nothing is counted.
    if #first_two == 1 then call('DEL', shares) end
    local enough = passing[DEFAULT_TENANT]
    while not enough do enough = select(2, serve(DEFAULT_TENANT, 1)) end
  end
end

-- Keep up with what stock Celery adds to a lane's first list. `sorted` counts the messages that have been looked at.
local function sort_stock(lane)
  local list, sorted = list_of(queue, lane), tonumber(call('HGET', quota, 'sorted:' .. lane)) or 0
  local length = call('LLEN', list.key)
  list.was_sorted = sorted
  list.sorted = sorted < length and has_stock(list) and sort_out(list, sorted, args.ttl) or length
end

local function left_in(lane)
  local left = waiting_in(lane, DEFAULT_TENANT)
  if not has_named then return left end
  local shares = shares_key(queue, lane)
  left = left + call('ZCARD', shares)
  for name in pairs(readable[lane]) do
    local is_no_more = name == DEFAULT_TENANT or waiting_in(lane, name) == 0
    if is_no_more and call('ZSCORE', shares, name) then left = left - 1 end
  end
  return left
end

if summary.shared then
  for lane = 0, LANES - 1 do sort_stock(lane) end
  queues_version, has_named = version_of(queue), call('HGET', quota, 'shared')
end
over = args.reserved and claim_reserved(args.reserved)
for lane = 0, LANES - 1 do
  local room = args.room[lane + 1]
  if not over and room > 0 and (has_named or waiting_in(lane, DEFAULT_TENANT) > 0) then
    claim_lane(lane, room, args.passing[lane + 1])
  end
end
for _, list in ipairs(lists) do
  local taken = list.taken or 0
  if taken > 0 then call('LTRIM', list.key, '0', text(-taken - 1)) end
  if list.line then summary.lines[list.line].backlog = remaining(list) > 0 end
  local sorted = list.sorted and math.max(0, list.sorted - taken)
  if sorted ~= list.was_sorted then call('HSET', quota, 'sorted:' .. list.lane, sorted) end
  if list.pushed then has_named = true end
end
if #reply > 1 then call('ZADD', LEASES, text(now + args.lease), owner) end
flush()
for lane = 0, LANES - 1 do summary.left[lane + 1] = blocked[lane] and 0 or left_in(lane) end
reply[1] = cjson.encode(summary)
return reply
