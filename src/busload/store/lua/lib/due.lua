-- Acting on the timers that are due, in any queue.

#include states

local MAX_TIMERS = 256

local function unkeep(queue, field)
  local account = line_named(string.match(field, '^%d+ (.+)$')).account
  account.kept = account.kept - (call('HGET', queue_key(queue, 'kept'), field) or 0)
  call('HDEL', queue_key(queue, 'kept'), field)
end

local function fire(queue, timer)
  local what, subject = string.match(timer, '^(%a+) (.+)$')
  if what == 'unkeep' then return unkeep(queue, subject) end
  local record = current(subject) -- which is all that "expire" needs
  if what == 'wake' and record and record.state == 'delayed' then requeue(record) end
end

-- Returns true if more may be due.
local function run_timers()
  local left = MAX_TIMERS
  while left > 0 do
    local queue = call('ZRANGE', $ALARMS, '-inf', text(now), 'BYSCORE', 'LIMIT', '0', '1')[1]
    if not queue then return false end
    local timers = queue_key(queue, 'timers')
    local due = call('ZRANGE', timers, '-inf', text(now), 'BYSCORE', 'LIMIT', 0, left)
    call_in_parts('ZREM', timers, due)
    for i = #due, 1, -1 do fire(queue, due[i]) end -- so that the first to wake ends up in front
    local next_at = call('ZRANGE', timers, '0', '0', 'WITHSCORES')[2]
    if next_at then call('ZADD', $ALARMS, next_at, queue) else call('ZREM', $ALARMS, queue) end
    left = left - 1 - #due
  end
  return true
end
