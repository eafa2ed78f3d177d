-- Note that somebody who keeps calling has reached Redis, and return since when that has been so without a gap.
-- A gap may have been an outage, which no uptime shows after a failover or a partition.
local function attend(gap_ms)
  local since = math.min(call('GET', $ATTENDED) or now, now) -- a new primary's clock may be behind
  call('SET', $ATTENDED, text(since), 'PX', text(math.min(gap_ms or math.huge, 5000)))
  return since
end
