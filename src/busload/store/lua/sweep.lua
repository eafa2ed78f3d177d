-- Take the next dead messages out from between stock Celery's, in a queue that no worker will claim from.
-- In:  {queue, is_first}
-- Out: 1 once all have been looked at.

#include prelude
#include flush

local MAX_SWEPT = 256

local is_done = true
for lane = 0, LANES - 1 do
  local line = line_of(args.queue, lane, $DEFAULT_TENANT)
  if args.is_first then line.account.swept = 0 end
  if is_done and line.account.dead > 0 then is_done = sweep(line, 'swept', MAX_SWEPT, discard) end
end
return flush(is_done and 1 or 0)
