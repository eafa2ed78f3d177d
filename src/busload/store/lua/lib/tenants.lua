-- Tenants' settings, and what they have used of their limits for each minute.

local MINUTE_MS = 60000
local UNLISTED_SETTINGS = { weight = 1 }

local settings = {}

-- As in wire/tenants.py.
local function settings_of(tenant)
  if not settings[tenant] then
    local stored = call('HGET', $TENANTS, tenant)
    settings[tenant] = stored and cjson.decode(stored) or UNLISTED_SETTINGS
  end
  return settings[tenant]
end

local meters = {}

-- A tenant's `requests` and `tokens` meters, where it has those limits. Each is a leaky bucket that loses `most` a
-- minute, and a limit as in limits.lua. Changes to `used` are written.
local function meters_of(tenant)
  if meters[tenant] then return meters[tenant] end
  local own = branch(meters, tenant)
  local given = settings_of(tenant)
  for name, most in pairs({ requests = given.requests_per_minute, tokens = given.tokens_per_minute }) do
    local used, at = unpack(call('HMGET', $ALLOWANCE .. tenant, name, 'at'))
    local leaked = math.max(0, now - (at or now)) * most / MINUTE_MS
    own[name] = { name = name, unit = name, most = most, used = math.max(0, (used or 0) - leaked), leaks = true }
  end
  return own
end

-- How long a meter takes to lose so much.
local function leak_time(meter, amount) return math.ceil(amount * MINUTE_MS / meter.most) end

local function write_meters()
  for tenant, own in pairs(meters) do
    local empty_in = 0
    for name, meter in pairs(own) do
      call('HSET', $ALLOWANCE .. tenant, name, math.max(0, meter.used), 'at', text(now))
      empty_in = math.max(empty_in, leak_time(meter, meter.used))
    end
    if next(own) then call('PEXPIRE', $ALLOWANCE .. tenant, text(empty_in)) end
  end
end
