-- Read what an operator watches of some queues.
-- In:  {queues, periods: how many of `recent` to add up, the present one included}
-- Out: JSON: for each, {lanes: [{length, running, items, bytes, kept_bytes, oldest_seconds?}], totals, recent}

#include prelude
#include flush
#include fronts

local function add_numbers(key, sums)
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do sums[fields[i]] = sums[fields[i]] + fields[i + 1] end
  return sums
end

local function oldest_seconds(queue, lane)
  local oldest
  for _, record in ipairs(fronts_of(queue, lane)) do oldest = math.max(oldest or 0, (now - record.arrived) / 1000) end
  return oldest
end

local function survey_lane(queue, lane)
  local default = line_of(queue, lane, $DEFAULT_TENANT)
  local sums = lane_account(default)
  local oldest = sums.queued > 0 and oldest_seconds(queue, lane) or nil
  local stock = stock_in(default)
  return {
    length = sums.queued + stock, running = sums.running,
    items = math.max(sums.items, sums.queued) + stock, bytes = sums.bytes, kept_bytes = sums.kept,
    oldest_seconds = oldest,
  }
end

local function survey(queue)
  local seen = { lanes = {}, totals = counts(), recent = counts() }
  for lane = 0, LANES - 1 do seen.lanes[lane + 1] = survey_lane(queue, lane) end
  if queue == name_queue(queue) then
    add_numbers(queue_key(queue, 'totals'), seen.totals)
    for ago = 0, args.periods - 1 do add_numbers(recent_key(queue, ago), seen.recent) end
    seen.recent.first_drained = nil
  end
  return seen
end

local surveys = {}
for i, queue in ipairs(args.queues) do surveys[i] = survey(queue) end
return flush(cjson.encode(surveys))
