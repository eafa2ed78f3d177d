-- Taking requests from under a lease, with or without blame.

#include dead_letters
#include states

local function message_of(record)
  return record.blobs and call('GET', blob_key(record.id, 1)) or call('HGET', $LEASE .. record.owner, record.id) or ''
end

-- The records under a lease, youngest first, which is the order in which to put them back.
local function held_by(owner)
  local ids, held = call('HKEYS', $LEASE .. owner), {}
  preload(ids)
  for _, id in ipairs(ids) do
    local record = load(id)
    if record and record.state == 'running' and record.owner == owner then
      held[#held + 1] = record
    else
      gather('HDEL', $LEASE .. owner, id)
    end
  end
  table.sort(held, function(a, b) return a.arrived > b.arrived end)
  return held
end

-- Count a death against a running request. A suspect is blamed only once it runs alone, and is then a dead letter,
-- with the reason `why`.
local function survives_blame(record, why)
  if record.alone then
    record.deaths = record.deaths + 1
    dead_letter(queue_of(record), record.id, 'poison', why, message_of(record))
    abort(record, 'failed', 'poison', why)
    return false
  end
  record.deaths = math.min((record.deaths or 0) + 1, $DEATHS_OF_A_SUSPECT)
  return true
end
