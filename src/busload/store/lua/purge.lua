-- Go through the next few records, and end those of some queues or of a tenant.
-- In:  {cursor, queues: {queue: true}, code, message}: their open requests fail.
--      {cursor, tenant}: its open requests are cancelled, and all of its requests forgotten.
-- Out: the next cursor, which is "0" at the end.

#include prelude
#include flush

local PAGE = 128

-- A stock Celery task's result stays for its caller, unless its id has a scope, by which a successor could name it.
local function forget(record)
  if OPEN[record.state] then cancel(record) end
  if record.life == 'stock' and not string.find(record.id, '^@') then return end
  drop_result(record)
  record.expires = now - 1
  save(record)
end

if args.tenant and not settings_of(args.tenant).removed then return '0' end -- its name is in use again

local cursor, keys = unpack(call('SCAN', args.cursor, 'MATCH', $RECORD .. '*', 'COUNT', PAGE))
local ids = {}
for i, key in ipairs(keys) do ids[i] = string.sub(key, #$RECORD + 1) end
preload(ids)
for _, id in ipairs(ids) do
  local record = load(id)
  if record and record.line then
    local queue, _, tenant = parse_line(record.line)
    if tenant == args.tenant then
      forget(record)
    elseif args.queues and args.queues[queue] and OPEN[record.state] then
      abort(record, 'failed', args.code, args.message)
    end
  end
end
return flush(cursor)
