-- Close an old store to old processes and to new ones, unless a worker holds a lease. Running it again changes nothing.
-- Out: how many workers hold one.

local call = redis.call
if call('TYPE', $FORMAT).ok == 'string' then return 0 end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local live = call('ZCOUNT', $LEASES, now, '+inf')
if live > 0 then return live end

for _, key in ipairs($SET_ASIDE) do
  if call('EXISTS', key) == 1 then call('RENAME', key, $ASIDE .. key) end
end
-- A worker whose lease has lapsed may only be frozen. When it wakes, it reads this before it claims.
for _, owner in ipairs(call('ZRANGE', $LEASES, 0, -1)) do call('SET', $HELD .. owner, $FENCE) end
for _, key in ipairs($FENCED) do call('SET', key, $FENCE) end
call('DEL', $LEASES)
call('SET', $FORMAT, $MIGRATING)
return 0
