-- Read what gateways say of the fleet as a whole, and say it.
-- In:  [{id?: for a fleet that has none, keyed?: the caller is a gateway that requires a key}]
-- Out: for each, [the fleet's id or nil, whether API keys are in force]

local KEYED_MS = 10000

local function ask(query)
  if query.id then call('SET', FLEET, query.id, 'NX') end
  if query.keyed then call('SET', KEYS_REQUIRED, 1, 'PX', KEYED_MS) end
  return { call('GET', FLEET), call('EXISTS', API_KEYS, KEYS_REQUIRED) }
end

local replies = {}
for i, query in ipairs(args) do replies[i] = ask(query) end
return replies
