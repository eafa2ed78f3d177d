-- Cancel requests, queued or running.
-- In:  [{id, tenant?, remember?}]. With `remember`, an unknown id counts as cancelled for that long: Celery's revoke
--      may name a stock message that no worker has claimed yet.
-- Out: each request's state afterwards, or nil if it is unknown.

#include prelude
#include flush

local function remember(id, ttl)
  local result = failure(id, 'cancelled', 'cancelled', CANCELLED)
  if not call('SET', $RESULT .. id, result, 'NX', 'PX', text(ttl)) then return false end
  call('PUBLISH', $RESULT .. id, result)
  save({ id = id, state = 'cancelled', expires = now + ttl })
  return 'cancelled'
end

local function cancel_one(order)
  local record = current_for(order)
  if not record then return order.remember ~= nil and remember(order.id, order.remember) end
  if OPEN[record.state] then cancel(record) end
  return record.state
end

local states = {}
for i, order in ipairs(args) do states[i] = cancel_one(order) end
return flush(states)
