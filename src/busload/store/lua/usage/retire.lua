-- Move a removed tenant's days of usage to another name, unless its own is in use again.
-- In:  {tenant, to}

if not settings_of(args.tenant).removed then return end
local today = math.floor(now / DAY_MS)
for day = today - USAGE_DAYS, today do
  local index = USAGE .. text(day)
  local from, to = index .. ':' .. args.tenant, index .. ':' .. args.to
  local fields = call('HGETALL', from)
  if #fields > 0 then
    for i = 1, #fields, 2 do call('HINCRBY', to, fields[i], fields[i + 1]) end
    call('PEXPIREAT', to, text((day + USAGE_DAYS + 1) * DAY_MS))
    call('SADD', index, args.to)
    call('SREM', index, args.tenant)
    call('DEL', from)
  end
end
