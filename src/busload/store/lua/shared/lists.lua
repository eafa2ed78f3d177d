-- The lists in which messages wait. A lane has one for each tenant and format version.
--
-- A list's number says all three, and is what a record calls its `lane`.

local LISTS_PER_TENANT = 64

local function list_key(queue, number) return number == 0 and queue or queue .. LANE_SEPARATOR .. text(number * 3) end

-- A message's id, a guess at its items, and the tenant that a stock one names. Nil if it is no Celery message.
local function identify(message)
  local id = string.match(message, ID_PATTERN)
  if id then return id, 1 end
  if not string.find(message, '^%s*{') then return nil end
  local ok, envelope = pcall(cjson.decode, message)
  if not ok then
    -- cjson refuses half a surrogate pair, which a stock `kwargsrepr` can hold. Swap each for a character that no
    -- id may have either, once escaped backslashes are out of the way.
    local mended = message:gsub([[\\]], [[\u005c]]):gsub('\\u[dD][89a-fA-F]', '\\u01')
    ok, envelope = pcall(cjson.decode, mended)
  end
  if not (ok and type(envelope) == 'table' and type(envelope.headers) == 'table') then return nil end
  id = envelope.headers.id
  if type(id) ~= 'string' or #id > 256 or not string.find(id, '^[ -~]+$') then return nil end
  local tenant = envelope.headers[TENANT_HEADER]
  local is_named = type(tenant) == 'string' and #tenant <= 48 and string.find(tenant, '^%w[%w_.-]*$')
  return id, math.max(1, math.floor(#tostring(envelope.body) / 512)), is_named and tenant ~= DEFAULT_TENANT and tenant
end

-- The lists that this script has met: all of them, and by queue and number.
local lists, lists_by_queue = {}, {}

-- The number may be text. `items`, `bytes`, `listed` and `withdrawn` are what this script adds to the list's quota.
local function list_of(queue, given)
  local known = branch(lists_by_queue, queue)
  if known[given] then return known[given] end
  local number = tonumber(given)
  if not known[number] then
    lists[#lists + 1] = {
      queue = queue, number = text(number), key = list_key(queue, number), lane = number % LANES,
      tenant_number = math.floor(number / LISTS_PER_TENANT), items = 0, bytes = 0, listed = 0, withdrawn = 0,
    }
    known[number] = lists[#lists]
  end
  known[given] = known[number]
  return known[given]
end

local function tenant_of(list)
  list.tenant = list.tenant or name_of(list.tenant_number)
  return list.tenant
end

-- Whether a caller who acts `for_default` has named another tenant's request, which lies in the list of this number.
-- Only a stock task can be named so: its id is of Celery's making, and has no tenant's scope.
local function is_foreign(query, number) return query.for_default and (tonumber(number) or 0) >= LISTS_PER_TENANT end

local function list_number(lane, tenant_number, version)
  return lane + LANES * (version - 1) + LISTS_PER_TENANT * tenant_number
end

-- The highest format version that the queue has admitted.
local function version_of(queue) return tonumber(call('HGET', QUOTA .. queue, 'version')) or 1 end

-- A tenant's lists in a lane, up to a format version.
local function lists_of(queue, lane, tenant_number, last_version)
  local found = {}
  for version = tenant_number == 0 and 1 or FIRST_VERSION_WITH_TENANTS, last_version do
    found[#found + 1] = list_of(queue, list_number(lane, tenant_number, version))
  end
  return found
end

-- A list that messages may be pushed to. From now on, claims and surveys look there.
local function opened_list(queue, lane, tenant, version)
  local tenant_number = number_of(tenant)
  if tenant_number > 0 then version = math.max(version, FIRST_VERSION_WITH_TENANTS) end
  local list = list_of(queue, list_number(lane, tenant_number, version))
  if not list.tenant and version > 1 and call('HSETNX', QUOTA .. queue, 'listed:' .. list.number, '0') == 1 then
    if version > version_of(queue) then call('HSET', QUOTA .. queue, 'version', version) end
    if tenant_number > 0 then call('HSET', QUOTA .. queue, 'shared', '1') end
  end
  list.tenant = tenant
  return list
end

-- Every list that the queue has had, in order, and the fields of its quota.
local function all_lists_of(queue)
  local fields, quota, numbers = call('HGETALL', QUOTA .. queue), {}, { 0, 1, 2, 3 }
  for i = 1, #fields, 2 do
    quota[fields[i]] = tonumber(fields[i + 1])
    local number = tonumber(string.match(fields[i], '^listed:(%d+)'))
    if number and number >= LANES then numbers[#numbers + 1] = number end
  end
  table.sort(numbers)
  local found = {}
  for i, number in ipairs(numbers) do found[i] = list_of(queue, number) end
  return found, quota
end

-- What some lists hold. A stock message in line counts as one item.
local function contents_of(some_lists)
  local contents = { length = 0, items = 0, bytes = 0 }
  for _, list in ipairs(some_lists) do
    local n = list.number
    local items, bytes, listed, withdrawn =
      unpack(call('HMGET', QUOTA .. list.queue, 'items:' .. n, 'bytes:' .. n, 'listed:' .. n, 'withdrawn:' .. n))
    local length = call('LLEN', list.key)
    listed = tonumber(listed) or 0
    if withdrawn and withdrawn ~= '0' then
      length = math.max(math.min(length, listed), length - call('ZCARD', WITHDRAWN .. list.key))
    end
    contents.length = contents.length + length
    contents.items = contents.items + (items or 0) + math.max(0, length - listed)
    contents.bytes = contents.bytes + (bytes or 0)
  end
  return contents
end

-- Stock Celery fills the default tenant's lists without a word, so a claim looks at those itself.
local function announce(list)
  local is_named = list.tenant_number > 0
  if is_named then join(shares_key(list.queue, list.lane), tenant_of(list)) end
  call('PUBLISH', WORK .. model_queue(list.queue), is_named and TENANT_NOTICE or '')
end

-- Put a message at the back of a list.
local function push(list, message)
  local pushed = branch(list, 'pushed')
  pushed[#pushed + 1] = message
end

local function write_lists()
  for _, list in ipairs(lists) do
    if list.pushed and call_with_all('LPUSH', list.key, list.pushed) == #list.pushed then announce(list) end
    if list.items ~= 0 or list.bytes ~= 0 or list.listed ~= 0 or list.withdrawn ~= 0 then
      local quota = QUOTA .. list.queue
      if list.tenant_number > 0 then
        tally(quota, 'named-items:' .. list.lane, list.items)
        tally(quota, 'named-bytes:' .. list.lane, list.bytes)
      end
      for _, field in ipairs({ 'items', 'bytes', 'listed', 'withdrawn' }) do
        tally(quota, field .. ':' .. list.number, list[field])
        list[field] = 0
      end
    end
    list.pushed = nil
  end
  write_tallies()
end

-- Mend what the scripts of version 1 leave undone when they end or put back a named tenant's request: the sums over
-- those tenants, and the tenant's place in the shares. Returns all the queue's lists.
local function recount(queue)
  local all, quota = all_lists_of(queue)
  local sums = {}
  for _, list in ipairs(all) do
    if list.tenant_number > 0 then
      for _, field in ipairs({ 'items:', 'bytes:' }) do
        local sum = 'named-' .. field .. list.lane
        sums[sum] = (sums[sum] or 0) + (quota[field .. list.number] or 0)
      end
      if call('EXISTS', list.key) == 1 then join(shares_key(queue, list.lane), tenant_of(list)) end
    end
  end
  for field, sum in pairs(sums) do tally(QUOTA .. queue, field, sum - (quota[field] or 0)) end
  write_tallies()
  return all
end
