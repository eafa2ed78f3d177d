-- Drop the results, events and retained messages of final requests. Their records stay a while, to catch late repeats.
-- In:  [{id, tenant}]
-- Out: for each, 1 if it was final.

#include prelude
#include flush

local function release(query)
  local record = current_for(query)
  if not (record and record.line) or OPEN[record.state] then return 0 end
  drop_result(record)
  if record.life ~= 'stock' then record.expires = math.min(record.expires, now + $BARE_RECORD_MS) end
  save(record)
  return 1
end

local released = {}
for i, query in ipairs(args) do released[i] = release(query) end
return flush(released)
