-- Take messages from the front of a queue's lanes, under a lease.
-- In:  {queue, generation, owner, serial, lease, ttl, room: [items wanted from each lane],
--      passing: [for each lane, {tenant: true} for those that the worker has enough of]}
-- Out: [{now, shared, left, lines: {name: {weight, generation?, backlog}}}, record, message, record, message...];
--      or nil if the catalog has changed. A large message is nil, and is left for a download.
--      `left` is about how many messages each lane still has, and `shared` says that tenants exist.
--
-- Tenants take turns by virtual token counters (Sheng et al., arXiv 2401.00588): the one that has been served the
-- fewest tokens for its weight goes next. While the default tenant has a lane to itself, nothing is counted.

#include prelude
#include flush
#include dead_letters
#include stock

local MAX_MESSAGES, MAX_BYTES, MAX_PAGE = 512, 1024 * 1024, 64
-- A turn takes a part of the claim, so that a batch mixes tenants, yet its cost does not grow with their number.
local TURNS_PER_CLAIM, MAX_TURNS = 4, 128

if is_stale(args.generation) then return false end

local queue, lease = args.queue, $LEASE .. args.owner
local summary = { now = now, shared = call('EXISTS', $TENANTS, $TENANTS_SEEN) > 0, left = {}, lines = {} }
local reply, messages_seen, bytes_seen = { '' }, 0, 0

local function is_spent() return messages_seen >= MAX_MESSAGES or bytes_seen >= MAX_BYTES end

local function take(record, entry)
  set_state(record, 'running')
  record.owner, record.serial = args.owner, args.serial
  -- Even a first claim may follow one that Redis has lost, with its events.
  if record.replid and record.replid ~= replid() then
    record.seam = record.seam or call('LLEN', $STREAM .. record.id)
  end
  save(record)
  gather('HSET', lease, record.id, entry)
  local message = entry
  if record.blobs then
    message = record.size <= $LARGE_BYTES and call('GET', blob_key(record.id, 1))
    bytes_seen = bytes_seen + (message and #message or 0)
  end
  reply[#reply + 1] = packed[record.id]
  reply[#reply + 1] = message
end

-- The stub of a stock message that is to run from this line, or nil.
local function adopt_at_front(line, message)
  local stock = read_stock(message)
  if not stock then
    dead_letter(queue, '', 'unreadable', 'not a Celery v2 message with a printable id', message)
  elseif stock.tenant ~= line.tenant then
    divert(line, stock, message, args.ttl)
  else
    return adopt(line, stock, message, args.ttl)
  end
end

-- Deal with the message at the front of a line. Returns its record if it was taken.
local function claim_entry(line, entry, digest, id)
  messages_seen, bytes_seen = messages_seen + 1, bytes_seen + #entry
  if not id then
    entry = adopt_at_front(line, entry)
    if not entry then return nil end
    digest, id = identify(entry)
  end
  local record = waiting_record(line, digest, id)
  if record then take(record, entry) else uncount_dead(line, entry) end
  return record
end

-- About how many messages hold so many items. Nothing bounds the size of stock messages, so none is read ahead.
local function page_size(line, items)
  if items <= 1 or stock_in(line) > 0 then return 1 end
  local account = line.account
  local messages_per_item = (account.queued + account.running) / math.max(account.items, 1)
  return math.max(1, math.min(MAX_PAGE, items, math.ceil(items * messages_per_item)))
end

-- Take about `room` items from a line, or about `most_tokens`. Returns the items and the tokens taken.
local function claim_line(line, room, most_tokens)
  local items, tokens = 0, 0
  local function wants_more() return items < room and tokens <= most_tokens and not is_spent() end
  while wants_more() do
    local size = page_size(line, room - items)
    local page, digests, ids, wanted = call('LRANGE', line.list, text(-size), '-1'), {}, {}, {}
    for i, entry in ipairs(page) do
      digests[i], ids[i] = identify(entry)
      wanted[#wanted + 1] = ids[i]
    end
    preload(wanted)
    local left = #page
    while left > 0 and wants_more() do
      local record = claim_entry(line, page[left], digests[left], ids[left])
      if record then items, tokens = items + record.items, tokens + record.tokens end
      left = left - 1
    end
    if #page > 0 then drop_front(line, #page - left) end
    if #page < size then break end
  end
  if items > 0 then
    local given = summary.shared and settings_of(line.tenant) or UNLISTED_SETTINGS
    local backlog = line.account.queued + stock_in(line) > 0
    summary.lines[line.name] = { weight = given.weight, generation = given.generation, backlog = backlog }
  end
  return items, tokens
end

-- A tenant that runs out of work stays until its count is the lowest, so a pause sheds no debt. The others may go
-- ahead of one that the worker is `passing`, but only by a head start.
local function take_turns(lane, room, passing, rivals)
  local shares, turn = shares_key(queue, lane), math.ceil(room / math.min(rivals, TURNS_PER_CLAIM))
  local place, passed_at = 0, nil
  for _ = 1, MAX_TURNS do
    local tenant, count = unpack(call('ZRANGE', shares, text(place), text(place), 'WITHSCORES'))
    if not tenant or room <= 0 or is_spent() then return end
    local head_start = passed_at and $HEAD_START_TOKENS - (count - passed_at) * settings_of(tenant).weight or math.huge
    if head_start < 0 then return end
    local has_work = call('EXISTS', list_key(queue, lane, tenant)) == 1
    if has_work and not passing[tenant] then
      local line = line_of(queue, lane, tenant)
      local items, tokens = claim_line(line, math.min(room, turn), head_start)
      charge_share(line, tokens)
      room = room - items
    elseif has_work or passed_at then
      place, passed_at = place + 1, passed_at or tonumber(count)
    else
      call('ZREM', shares, tenant)
    end
  end
end

-- Returns how many messages are left in the lane.
local function claim_lane(lane, room, passing)
  local shares = shares_key(queue, lane)
  if call('EXISTS', list_key(queue, lane, $DEFAULT_TENANT), shares) == 0 then return 0 end
  local default = line_of(queue, lane, $DEFAULT_TENANT)
  if summary.shared then
    sort_stock(default, args.ttl)
    write_pushes()
  end

  local counted = summary.shared and call('ZCARD', shares) or 0
  if counted == 1 and call('ZSCORE', shares, $DEFAULT_TENANT) then counted = counted - call('DEL', shares) end
  if room > 0 and counted > 0 then
    if call('EXISTS', default.list) == 1 then join_shares(default) end
    take_turns(lane, room, passing, call('ZCARD', shares))
  elseif room > 0 and not passing[$DEFAULT_TENANT] then
    claim_line(default, room, math.huge)
  end

  for _, line in ipairs(lines) do add_to_sums(line) end
  return call('LLEN', default.list) + lane_account(default).queued - default.account.queued
end

for lane = 0, LANES - 1 do summary.left[lane + 1] = claim_lane(lane, args.room[lane + 1], args.passing[lane + 1]) end
if #reply > 1 then call('ZADD', $LEASES, text(now + args.lease), args.owner) end
reply[1] = cjson.encode(summary)
return flush(reply)
