-- Read or remove dead letters.
-- In:  {remove: [entry]}, {purge: true}, or {after: entry} to read the next few.
-- Out: how many were removed, or [[entry, [field, value...]]]

if args.after then return call('XRANGE', DEAD, '(' .. args.after, '+', 'COUNT', 16) end
if args.purge then return call('XTRIM', DEAD, 'MAXLEN', 0) end
local removed = 0
for _, entry in ipairs(args.remove) do removed = removed + call('XDEL', DEAD, entry) end
return removed
