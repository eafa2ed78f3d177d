-- Move the next of a queue's stock messages to their tenants' lines, as a claim does. No worker may be running.
-- In:  {queue, ttl}
-- Out: 1 once all have been looked at.

#include prelude
#include flush
#include stock

for lane = 0, LANES - 1 do
  if not sort_stock(line_of(args.queue, lane, $DEFAULT_TENANT), args.ttl) then return flush(0) end
end
return flush(1)
