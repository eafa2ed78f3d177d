-- Take one step towards dropping all that a removed tenant has in Redis. Its usage stays.
-- In:  {tenant, counts: [what its totals count], cursor?}
--      With no cursor, empty its lists; with one, go through the next few records.
-- Out: the next step's cursor, '' while its lists hold more, or nil when it is done or the name is in use again.

local PAGE = 100
local tenant = args.tenant
if not settings_of(tenant).removed then return false end
local number = number_of(tenant)

local function queues()
  local all = call('HKEYS', VERSIONS)
  for queue in pairs(registry_entries()) do all[#all + 1] = queue end
  return all
end

-- Its stock messages lie in the default tenant's lists until a claim sorts them out, and no worker may be running.
local function is_stock_sorted()
  for queue, entry in pairs(registry_entries()) do
    local ttl = text(math.ceil(cjson.decode(entry).result_ttl * 1000))
    for lane = 0, LANES - 1 do
      local list, sorted = list_of(queue, lane), tonumber(call('HGET', QUOTA .. queue, 'sorted:' .. lane)) or 0
      if sorted < call('LLEN', list.key) then
        sorted = sort_out(list, sorted, ttl)
        call('HSET', QUOTA .. queue, 'sorted:' .. lane, sorted)
        if sorted < call('LLEN', list.key) then return false end
      end
    end
  end
  return true
end

-- Returns how many messages it took out. None may stay as withdrawn, since a successor may use the same ids.
local function empty(list, most)
  for taken = 0, most - 1 do
    local message = call('RPOP', list.key)
    if not message then return taken end
    local record = not discard(list, message) and load(identify(message) or '')
    if record and record.state == 'queued' and record.list == list then
      count_listed(record, -1)
      record.state = 'popped'
      cancel(record)
    end
  end
  return most
end

local function empty_lists()
  local left = PAGE
  for _, queue in ipairs(queues()) do
    for lane = 0, LANES - 1 do
      for _, list in ipairs(lists_of(queue, lane, number, version_of(queue))) do left = left - empty(list, left) end
    end
  end
  return flush(left > 0 and '0' or '')
end

-- A stock Celery task's result stays for its caller: its id has no tenant's scope, so no successor can name it.
local function drop(id)
  if math.floor((call('HGET', RECORD .. id, 'lane') or 0) / LISTS_PER_TENANT) ~= number then return end
  local record = load(id)
  if is_open(record) then cancel(record) end
  if not record.bytes then return end
  if call('UNLINK', RESULT .. id) > 0 then uncount_result(record.list, call('HGET', record.key, 'kept') or '') end
  call('UNLINK', record.key, STREAM .. id, UPLOAD .. id)
end

local function drop_counts()
  call('DEL', ALLOWANCE .. tenant)
  for _, queue in ipairs(queues()) do
    for lane = 0, LANES - 1 do call('ZREM', shares_key(queue, lane), tenant) end
    for _, what in ipairs(args.counts) do call('HDEL', USAGE_TOTALS .. queue, what .. ':' .. tenant) end
  end
end

if not args.cursor then return is_stock_sorted() and empty_lists() or '' end
local cursor, records = unpack(call('SCAN', args.cursor, 'MATCH', RECORD .. '*', 'COUNT', PAGE))
for _, key in ipairs(records) do drop(string.sub(key, #RECORD + 1)) end
flush()
if cursor ~= '0' then return cursor end
drop_counts()
return false
