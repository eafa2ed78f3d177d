-- The limits on admission: a tenant's own, and those of a lane.

-- Where tenants exist, one may hold this part of what the others leave of a lane, so there is always room for another.
local TENANTS_PART = 0.8

-- Milliseconds until `items` will have drained, at the lane's rate since its last bucket but one began.
local function drain_time(route, items)
  local drained, since = 0, now
  for earlier = bucket, bucket - 2, -1 do
    local f = call('HMGET', recent_key(route.queue, earlier), 'drained:' .. route.lane, 'first_drained')
    if f[1] then drained, since = drained + f[1], tonumber(f[2]) end
  end
  if drained == 0 then return 1000 end
  return math.min(60000, math.max(50, math.ceil(items * (now - since) / drained)))
end

-- By queue and lane, what is held there: by tenant number, and by all the `named` tenants together.
local holdings = {}

local function holding_of(route, whose)
  local queue, lane = route.queue, route.lane
  local known = branch(branch(holdings, queue), lane)
  if known[whose] then return known[whose] end
  if whose == 'named' then
    local items, bytes = unpack(call('HMGET', QUOTA .. queue, 'named-items:' .. lane, 'named-bytes:' .. lane))
    known[whose] = { items = tonumber(items) or 0, bytes = tonumber(bytes) or 0 }
  else
    known[whose] = contents_of(lists_of(queue, lane, whose, version_of(queue)))
  end
  known[whose].kept_key = kept_key(queue, lane, whose ~= 0 and whose)
  return known[whose]
end

-- How much there is of each thing that a lane limits. The results of open requests are on their way, so they count.
local function held(holding, what)
  if what ~= 'results' then return holding[what] end
  if not holding.kept then holding.kept, holding.first_expiry = kept_in(holding.kept_key) end
  return holding.kept + holding.bytes
end

-- The part of a lane's limit that is open to the route's tenant.
local function ceiling(route, what, limit)
  if not route.named then return limit end
  -- The default tenant can get past admission, by stock Celery, and that must not shut the others out.
  local others = held(route.named, what)
  if route.own ~= route.unnamed then
    others = others - held(route.own, what) + math.min(held(route.unnamed, what), TENANTS_PART * limit)
  end
  return TENANTS_PART * (limit - others)
end

-- By tenant, its open items in every queue and lane.
local open_items = {}

local function open_items_of(tenant_number)
  if open_items[tenant_number] then return open_items[tenant_number] end
  local open = { used = 0 }
  for _, registry in ipairs({ MODELS, LATER_MODELS, VERSIONS }) do
    for _, queue in ipairs(call('HKEYS', registry)) do
      local fields, first = {}, LISTS_PER_TENANT * tenant_number
      for i = 1, LANES * version_of(queue) do fields[i] = 'items:' .. text(first + i - 1) end
      for _, items in ipairs(call('HMGET', QUOTA .. queue, unpack(fields))) do open.used = open.used + (items or 0) end
    end
  end
  open_items[tenant_number] = open
  return open
end

-- Look up all that limits a route, whose `list` and `model` are known. Only where tenants exist does it get `named`.
local function find_limits(route)
  local tenant, number = route.list.tenant, route.list.tenant_number
  route.own, route.allowance = holding_of(route, number), {}
  route.may_keep = not route.transient and route.model.max_kept_bytes and route.model.max_kept_bytes[route.lane + 1] or 0
  if call('EXISTS', TENANTS) == 0 and call('HEXISTS', QUOTA .. route.queue, 'shared') == 0 then return end
  route.named, route.unnamed = holding_of(route, 'named'), holding_of(route, 0)
  route.allowance = allowance_of(tenant)
  if settings_of(tenant).max_queued_items then
    route.open = open_items_of(number)
    route.open.limit = settings_of(tenant).max_queued_items
  end
end

-- The limit of its own that the tenant would pass, and in how many milliseconds to try again.
local function tenants_refusal(route, items, tokens)
  local requests, spent, open = route.allowance.requests, route.allowance.tokens, route.open
  if requests and requests.used + 1 > requests.limit then
    return 'requests', leak_time(requests, requests.used + 1 - requests.limit)
  end
  if spent then
    -- A request that is larger than the limit goes once half is free, and leaves a debt.
    local over = spent.used + (tokens > spent.limit and spent.limit / 2 or tokens) - spent.limit
    if over > 0 then return 'tokens', leak_time(spent, over) end
  end
  if open and open.used > 0 and open.used + items > open.limit then
    return 'queued_items', drain_time(route, math.min(open.used, open.used + items - open.limit))
  end
end

-- For each of a tenant's limits: its name, the limit, what remains, and in how many milliseconds all will be free.
local function standing(route)
  local rows = {}
  local function add(name, meter, free_in)
    rows[#rows + 1] = { name, meter.limit, math.max(0, math.floor(meter.limit - meter.used)), free_in }
  end
  for name, meter in pairs(route.allowance) do add(name, meter, leak_time(meter, meter.used)) end
  if route.open then add('queued_items', route.open, route.open.used > 0 and drain_time(route, route.open.used) or 0) end
  return rows
end

-- What is full in the lane, and in how many milliseconds to try again.
local function lanes_refusal(route, items, bytes)
  local own, model = route.own, route.model
  -- Wait for a tenth of the lane as well, or the caller comes back to the same door.
  local slack = own.items / 10
  if REDIS_FULL then return 'memory', drain_time(route, items + slack) end
  if route.may_keep > 0 and held(own, 'results') >= ceiling(route, 'results', route.may_keep) and own.kept > 0 then
    return 'results', math.min(60000, own.first_expiry)
  end
  -- A tenant with nothing in the lane may add any request: one larger than the limits could otherwise never run.
  if own.items == 0 then return nil end
  local items_over = own.items + items - ceiling(route, 'items', model.max_queued_items)
  if items_over > 0 then return 'items', drain_time(route, items_over + slack) end
  local bytes_over = own.bytes + bytes - ceiling(route, 'bytes', model.max_queued_bytes)
  if bytes_over > 0 then
    local share = math.min(1, bytes_over / math.max(own.bytes, 1))
    return 'bytes', drain_time(route, share * own.items + slack)
  end
end

-- The verdict on a request that does not fit, or nil.
local function refusal(route, items, bytes, tokens)
  local what, wait = tenants_refusal(route, items, tokens)
  if what then return { 'limited', what, wait, standing(route) } end
  what, wait = lanes_refusal(route, items, bytes)
  return what and { 'overloaded', what, wait, route.named and 1 or 0 }
end

local function charge(route, items, bytes, tokens)
  local list, own = route.list, route.own
  list.items, list.bytes, list.listed = list.items + items, list.bytes + bytes, list.listed + 1
  own.items, own.bytes = own.items + items, own.bytes + bytes
  if not route.named then return end
  local named = route.named
  if own ~= route.unnamed then named.items, named.bytes = named.items + items, named.bytes + bytes end
  local requests, spent, open = route.allowance.requests, route.allowance.tokens, route.open
  if requests then requests.used = requests.used + 1 end
  if spent then spent.used = spent.used + tokens end
  if open then open.used = open.used + items end
end
