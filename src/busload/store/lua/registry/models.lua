-- Read the registry.
-- In:  [anything], one for each caller.
-- Out: for each, the fields of `StoredRegistry` in store/registry.py. A hash comes as [field, value, ...].

local entries, replies = {}, {}
for _, entry in pairs(registry_entries()) do entries[#entries + 1] = entry end
local registry = {
  entries, call('HGETALL', DEFAULTS), call('HVALS', VERSIONS), call('HGETALL', ALIASES),
  call('HGETALL', DEFAULT_RANKS), call('HGETALL', CURRENT), call('GET', EPOCH),
}
for i = 1, #args do replies[i] = registry end
return replies
