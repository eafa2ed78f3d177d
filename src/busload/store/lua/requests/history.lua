-- What records say of their requests, which is none of the callers' text.
-- In:  [id]
-- Out: for each, JSON for store/history.py, or nil if it is unknown.

local function history(id)
  local record = current(id)
  if not record then return false end
  local worker = record.owner and cjson.decode(call('HGET', WORKERS, record.owner) or '{}').name
  local list = record.list
  return cjson.encode({
    state = record.state, queue = list and model_queue(list.queue), tenant = list and tenant_of(list),
    lane = list and list.lane,
    items = record.items, arrived = record.arrived, deaths = record.deaths, claimed = record.owner ~= false,
    worker = worker, used = record.used, ending = call('HGET', record.key, 'ending'),
  })
end

local histories = {}
for i, id in ipairs(args) do histories[i] = history(id) end
return flush(histories)
