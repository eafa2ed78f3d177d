-- Close an old store to old processes and to new ones, unless a worker is in the way. Running it again changes nothing.
-- In:  {force}
-- Out: nil if it is closed; or else [how many workers hold a lease, the channels that workers listen on].

local call = redis.call
if call('TYPE', $FORMAT).ok == 'string' then return nil end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local live = call('ZCOUNT', $LEASES, now, '+inf')
-- A frozen worker of format 1 may have no lease left, and when it wakes it pops a message before any key can stop it.
-- But it keeps its subscription.
local channels = cjson.decode(ARGV[1]).force and {} or call('PUBSUB', 'CHANNELS', $WORK .. '*')
if live > 0 or #channels > 0 then return { live, channels } end

for _, key in ipairs($SET_ASIDE) do
  if call('EXISTS', key) == 1 then call('RENAME', key, $ASIDE .. key) end
end
-- A worker whose lease has lapsed may only be cut off. When it is back, it reads this before it claims.
for _, owner in ipairs(call('ZRANGE', $LEASES, 0, -1)) do call('SET', $HELD .. owner, $FENCE) end
for _, key in ipairs($FENCED) do call('SET', key, $FENCE) end
call('DEL', $LEASES)
call('SET', $FORMAT, $MIGRATING)
