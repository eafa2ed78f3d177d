-- What a line's requests have used. It is kept as usage, and replaces the estimates that were charged for them: to
-- the tenant's `share` of the lane at each claim, and to its `meter` of tokens at admission.

#include lines
#include tenants

local DAY_MS = 86400000

local function count_tokens(line, prompt, completion, cached)
  local usage = line.usage
  usage.prompt_tokens = usage.prompt_tokens + prompt
  if completion > 0 then usage.completion_tokens = usage.completion_tokens + completion end
  if cached > 0 then usage.cached_tokens = usage.cached_tokens + cached end
end

local function charge_share(line, tokens)
  local weighted = tokens / settings_of(line.tenant).weight
  call('ZADD', shares_key(line.queue, line.lane), 'XX', 'INCR', weighted, line.tenant)
end

local function correct_estimates(line)
  local usage, estimates = line.usage, line.estimates
  local owed = usage.prompt_tokens + $COMPLETION_COST * usage.completion_tokens - estimates.share
  if owed ~= 0 and call('EXISTS', shares_key(line.queue, line.lane)) == 1 then -- or nobody competes any more
    if owed > 0 then join_shares(line) end
    charge_share(line, owed)
  end
  local unmetered = usage.prompt_tokens + usage.completion_tokens - estimates.meter
  local meter = unmetered ~= 0 and meters_of(line.tenant).tokens
  if meter then meter.used = meter.used + unmetered end
end

local function write_usage(line)
  if next(line.usage) or next(line.estimates) then correct_estimates(line) end
  if not next(line.usage) then return end
  local tenant, queue, day = line.tenant, name_queue(line.queue), math.floor(now / DAY_MS)
  local index = $USAGE .. text(day)
  local daily, total = index .. ':' .. tenant, queue_key(queue, 'usage')
  local is_listed = tenant == $DEFAULT_TENANT or settings_of(tenant) ~= UNLISTED_SETTINGS
  for what, amount in pairs(line.usage) do
    if amount > 0 then
      call('HINCRBY', daily, what .. ':' .. queue, text(amount))
      tally(total, what .. ':' .. (is_listed and tenant or $UNLISTED), amount)
      if not string.find(what, '_tokens$') then tally_total(queue, what, amount) end
    end
  end
  if call('SADD', index, tenant) == 1 then
    for _, key in ipairs({ index, daily }) do call('PEXPIREAT', key, text((day + $USAGE_DAYS + 1) * DAY_MS)) end
  end
end
