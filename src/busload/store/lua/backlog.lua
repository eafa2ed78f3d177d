-- What waits in some queues. An empty one costs one command.
-- In:  [queue]
-- Out: JSON: {queue: [{lane, tokens, oldest, deadline?}]}, in seconds, for only the queues and lanes with work.
--      The requests that are first in line stand for the rest: in their tokens an item, and in their deadlines.

#include prelude
#include flush
#include fronts
#include stock

local function may_have_work(queue)
  local keys = {}
  for lane = 0, LANES - 1 do
    keys[#keys + 1] = list_key(queue, lane, $DEFAULT_TENANT)
    keys[#keys + 1] = shares_key(queue, lane)
  end
  return call('EXISTS', unpack(keys)) > 0
end

local function waiting_in(queue, lane)
  local default = line_of(queue, lane, $DEFAULT_TENANT)
  local sums = lane_account(default)
  local waiting, items, tokens = { lane = lane, oldest = 0 }, 0, 0
  for _, record in ipairs(sums.queued > 0 and fronts_of(queue, lane) or {}) do
    items, tokens = items + record.items, tokens + record.tokens
    waiting.oldest = math.max(waiting.oldest, (now - record.arrived) / 1000)
    if record.deadline then
      waiting.deadline = math.min(waiting.deadline or math.huge, (record.deadline - now) / 1000)
    end
  end
  local stock = stock_in(default)
  if sums.queued + stock == 0 then return nil end
  local items_per_request = math.max(1, sums.items / math.max(1, sums.queued + sums.running))
  waiting.tokens = (sums.queued * items_per_request + stock) * (items > 0 and tokens / items or TOKENS_PER_ITEM)
  return waiting
end

local backlog = {}
for _, queue in ipairs(args) do
  if may_have_work(queue) then
    for lane = 0, LANES - 1 do
      local waiting = waiting_in(queue, lane)
      if waiting then table.insert(branch(backlog, queue), waiting) end
    end
  end
end
return flush(cjson.encode(backlog))
