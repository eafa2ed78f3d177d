-- The limits on admission. Each is {name, unit, used, most}, where the unit names a field of a record, or "requests".
-- Whoever has used nothing may add one request of any size, which could otherwise never run.
--
-- A large request would never find room that small ones keep taking. So one that has waited long may take a limit's
-- `hold`, and nothing else passes that limit until it has, or has stopped asking.

#include lines
#include tenants

-- Where tenants exist, one may have this part of what the others leave, so there is always room for another.
local TENANTS_PART = 0.8
local HOLD_MS = '2000' -- a caller that waits for room asks at least once a second

local function items_of(account) return account.items end
local function bytes_of(account) return account.bytes end
local function results_of(account) return account.kept + account.bytes end

-- A tenant's part of a limit, given its `own` account, that of `all` and the `default` tenant's. That one may have
-- used the whole limit before any other came, which counts against the others only up to its part.
local function part_of(limit, used_by, holders, is_shared)
  if not is_shared then return limit end
  local others = used_by(holders.all) - used_by(holders.own)
  if holders.default ~= holders.own then
    others = others - math.max(0, used_by(holders.default) - TENANTS_PART * limit)
  end
  return TENANTS_PART * (limit - others)
end

local function accounts_in_lane(line)
  local default = account_at(line.accounts_key, text(line.lane) .. ':' .. $DEFAULT_TENANT)
  return { own = line.account, all = lane_account(line), default = default }
end

local function accounts_in_fleet(line)
  return { own = tenant_account(line), all = fleet_account(), default = account_at($ACCOUNTS, $DEFAULT_TENANT) }
end

-- How long `items` take to drain, at the lane's rate since its last period but one began.
local function drain_time(line, items)
  local drained, since = 0, now
  for ago = 0, 2 do
    local count, first = unpack(call('HMGET', recent_key(line.queue, ago), 'drained:' .. line.lane, 'first_drained'))
    if count then drained, since = drained + count, tonumber(first) end
  end
  if drained == 0 then return 1000 end
  return math.min(60000, math.max(50, math.ceil(items * (now - since) / drained)))
end

-- A lane's own limit on results, or else the fleet's. The results of open requests are on their way, so they count.
local function limit_on_results(line, route, is_shared)
  local name, most, accounts_in = 'lane_results', route.max_kept_bytes, accounts_in_lane
  if not most then
    name, most = 'results', (call('GET', $MAXMEMORY) or 0) * $KEPT_PARTS[line.lane + 1]
    if most == 0 then return nil end
    accounts_in = accounts_in_fleet
  end
  local holders = accounts_in(line)
  most = part_of(most, results_of, holders, is_shared)
  return { name = name, unit = 'bytes', used = results_of(holders.own), most = most }
end

-- The limits on a route's requests, the tenant's own first; and whether tenants share the lane.
local function limits_on(line, route)
  local own, in_lane, limits = line.account, accounts_in_lane(line), {}
  local is_shared = line.tenant ~= $DEFAULT_TENANT or in_lane.all.items > own.items or call('EXISTS', $TENANTS) == 1
  local function add(limit) limits[#limits + 1] = limit end

  add(meters_of(line.tenant).requests)
  add(meters_of(line.tenant).tokens)
  local max_queued_items = settings_of(line.tenant).max_queued_items
  if max_queued_items then
    local hold = $HOLD .. line.tenant
    local used, holder = tenant_account(line).items, call('GET', hold)
    add({ name = 'queued_items', unit = 'items', used = used, most = max_queued_items, hold = hold, holder = holder })
  end
  if route.life == 'kept' then add(limit_on_results(line, route, is_shared)) end

  local hold = $HOLD .. line.name
  local holder = call('GET', hold)
  local most_items = part_of(route.max_queued_items, items_of, in_lane, is_shared)
  local most_bytes = part_of(route.max_queued_bytes, bytes_of, in_lane, is_shared)
  local items = own.items + stock_in(line)
  add({ name = 'items', unit = 'items', used = items, most = most_items, hold = hold, holder = holder })
  add({ name = 'bytes', unit = 'bytes', used = own.bytes, most = most_bytes, hold = hold, holder = holder })
  return limits, is_shared
end

-- The first limit that a request would pass, and by how much.
local function first_exceeded(limits, record, may_hold)
  for i = 1, #limits do
    local limit = limits[i]
    if limit.holder and limit.holder ~= record.id then return limit, 0 end
    local amount = record[limit.unit] or 1
    -- More tokens than a minute's go once half are free, and leave a debt.
    if limit.leaks and amount > limit.most then amount = limit.most / 2 end
    if limit.used > 0 and limit.used + amount > limit.most then
      local takes_hold = may_hold and limit.hold and amount > limit.most / 10
      if takes_hold then call('SET', limit.hold, record.id, 'PX', HOLD_MS) end
      return limit, math.min(limit.used, limit.used + amount - limit.most)
    end
  end
end

local function use(limits, record)
  for i = 1, #limits do
    local limit = limits[i]
    limit.used = limit.used + (record[limit.unit] or 1)
    if limit.holder then
      call('DEL', limit.hold)
      limit.holder = nil
    end
  end
end

-- How long until so much of a limit is free.
local function time_to_free(line, route, limit, amount)
  if limit.leaks then return leak_time(limit, amount) end
  if not limit.hold then return math.min(60000, route.ttl) end -- results, which go as they expire
  local items = limit.unit == 'items' and amount or line.account.items * amount / math.max(limit.used, 1)
  return drain_time(line, items)
end

-- {the limit's name, when to try again, and for each limit: its name, its size, what is left and when all will be}
local function refusal(line, route, limits, exceeded, over)
  local standing = {}
  for i, limit in ipairs(limits) do
    local all_free_in = limit.used > 0 and time_to_free(line, route, limit, limit.used) or 0
    standing[i] = { limit.name, limit.most, math.max(0, math.floor(limit.most - limit.used)), all_free_in }
  end
  -- Wait for a tenth of a queue as well, or the caller comes back to the same door.
  local slack = exceeded.hold and exceeded.used / 10 or 0
  return { exceeded.name, time_to_free(line, route, exceeded, over + slack), standing }
end
