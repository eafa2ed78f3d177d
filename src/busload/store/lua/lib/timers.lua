-- Setting a queue's timers. `run_timers` in due.lua acts on them.

#include writes

-- By queue, the earliest timer that this script has set.
local alarms = {}

local function set_timer(queue, timer, at)
  gather('ZADD', queue_key(queue, 'timers'), text(at), timer)
  alarms[queue] = math.min(alarms[queue] or at, at)
end

local function clear_timer(queue, timer) gather('ZREM', queue_key(queue, 'timers'), timer) end

local function write_alarms()
  for queue, at in pairs(alarms) do call('ZADD', $ALARMS, 'LT', text(at), queue) end
end
