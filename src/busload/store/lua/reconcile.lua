-- Make a lease agree with what its worker has in hand. The rest goes back in line, and that is no attempt.
-- In:  {owner, holding: {id: serial}, blamed: {id: true}, leaving}. With `leaving`, the worker gives up its lease.
--      The `blamed` were with the worker's backend when it went down, so for them it is an attempt.
-- Out: [id, state, id, state...] for those in hand that are no longer the worker's to run.

#include prelude
#include flush
#include leases

local POISON = 'a backend or its worker went down three times while running it, the last with nothing else in hand'

local confirmed = {}
for _, record in ipairs(held_by(args.owner)) do
  if record.serial == args.holding[record.id] then
    confirmed[record.id] = true
  elseif not args.blamed[record.id] or survives_blame(record, POISON) then
    requeue(record)
  end
end

local gone = {}
for id in pairs(args.holding) do
  if not confirmed[id] then
    local record = load(id)
    gone[#gone + 1] = id
    gone[#gone + 1] = record and not OPEN[record.state] and record.state or 'lost'
  end
end

if args.leaving and next(confirmed) then
  -- What it still holds may be what broke it: let the lease lapse now, so that the death is counted.
  call('ZADD', $LEASES, text(now - 1), args.owner)
elseif args.leaving then
  call('ZREM', $LEASES, args.owner)
  call('HDEL', $WORKERS, args.owner)
end
return flush(gone)
