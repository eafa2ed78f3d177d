-- Close the callbacks that were sent, and take the next that are due. Unless closed, those come due again.
-- In:  {sent: [id], retry_in, limit}
-- Out: [record]. Its first blob is the message, and its second the result.

#include prelude
#include flush

for _, id in ipairs(args.sent) do
  local record = call('ZREM', $OUTBOX, id) == 1 and load(id)
  if record then
    drop_blobs(record)
    record.expires = now + record.ttl
    save(record)
  end
end

local due = {}
for _, id in ipairs(call('ZRANGE', $OUTBOX, '-inf', text(now), 'BYSCORE', 'LIMIT', 0, args.limit)) do
  if load(id) then
    call('ZADD', $OUTBOX, text(now + args.retry_in), id)
    due[#due + 1] = packed[id]
  else
    call('ZREM', $OUTBOX, id)
  end
end
return flush(due)
