-- Accept requests: drop duplicates, check the limits, push the messages.
-- In:  {routes, route: [...], id: [...], digest: [...], items: [...], bytes: [...], tokens: [...]}: a column for each
--      thing in which requests differ, and a message each. A request's `route` is its place among the `routes`:
--      [{queue, lane, fingerprint, tenant?, version?, default?, expires?, watcher?, transient?, brief?, retain?, upload?}]
--      `fingerprint`, `default` ([kind, name]), `alias` and `standby` are what the client believes of the registry.
--      The result of a `transient` request is dropped on delivery, so it is not counted as kept.
--      A `brief` one is kept no longer than a bare record.
--      With `retain`, a copy of the message lasts as long as the result.
--      With `upload` ({name, pieces, size}), the message is a stub for the one that was uploaded.
-- Out: for each, "accepted", "duplicate", "conflict" or "stale" (the client must read the registry again);
--      ["overloaded", what is full, retry after, 1 if tenants share the lane];
--      or ["limited", which of its tenant's limits, retry after, [[limit's name, limit, remaining, free in]]].
-- Redis refuses this script when it is full. The client then runs it with REDIS_FULL set and allow-oom, since
-- a request that is being sent again may have been accepted already.

local MANY = 16
local models = {}

local function model_of(queue)
  if models[queue] == nil then
    local entry = registry_entry(queue)
    models[queue] = entry and cjson.decode(entry)
  end
  return models[queue]
end

local function is_stale(route)
  return not route.model or route.model.fingerprint ~= route.fingerprint
    or (route.default and call('HGET', DEFAULTS, route.default[1]) ~= route.default[2])
    or (route.alias and call('HGET', ALIASES, route.alias) ~= route.model.name)
    or (route.standby and (choice_of(model_queue(route.queue)) or {}).fingerprint == route.fingerprint)
end

local function has_lost_pieces(upload) return not REDIS_FULL and call('HLEN', PIECES .. upload.name) < upload.pieces end

-- Work out what a route's requests have in common: a verdict on them all, or else their limits and their `fields`.
local function prepare(route)
  route.model = model_of(route.queue)
  route.verdict = (is_stale(route) or route.upload and has_lost_pieces(route.upload)) and 'stale'
  if route.verdict then return end
  route.list = opened_list(route.queue, route.lane, route.tenant or DEFAULT_TENANT, route.version or 1)
  route.deadline = route.expires and text(now + route.expires)
  route.accepted, route.arrived, route.refused = 0, 0, 0
  find_limits(route)

  local ttl = math.min(math.ceil(route.model.result_ttl * 1000), route.brief and BARE_RECORD_MS or math.huge)
  route.fields = { 'v', '1', 'state', 'queued', 'queue', route.queue, 'lane', route.list.number, 'arrived', text(now),
    'ttl', text(ttl) }
  local optional = {
    deadline = route.deadline, watchers = route.watcher, kept = not route.transient and 'due' or nil,
    size = route.upload and route.upload.size, tokens = route.named and '',
    replid = route.model.kind == 'generate' and replid() or nil,
  }
  for field, value in pairs(optional) do
    local count = #route.fields
    route.fields[count + 1], route.fields[count + 2] = field, value
    if field == 'tokens' then route.tokens_at = count + 2 end
  end
end

local function accept(route, i, key, message)
  local upload = route.upload
  if upload then
    call('RENAME', PIECES .. upload.name, key)
    call('PERSIST', key)
  end
  if route.tokens_at then route.fields[route.tokens_at] = args.tokens[i] end
  call('HSET', key, 'digest', args.digest[i], 'items', args.items[i], 'bytes', args.bytes[i], 'message', message,
    unpack(route.fields))
  if route.retain then call('HSET', key, 'retained', message, 'retained_bytes', upload and upload.size or #message) end
  if route.deadline then gather('ZADD', DEADLINES, route.deadline, args.id[i]) end
  push(route.list, message)
end

-- Ids are nearly always new, which one call shows for them all.
local keys = {}
for i, id in ipairs(args.id) do keys[2 * i - 1], keys[2 * i] = RECORD .. id, RESULT .. id end
local all_new = #keys == 0 or call('EXISTS', unpack(keys)) == 0
local accepted = {}

local function admit(i)
  local route, key = args.routes[args.route[i]], keys[2 * i - 1]
  if accepted[key] or (not all_new and call('EXISTS', key, keys[2 * i]) > 0) then
    return call('HGET', key, 'digest') == args.digest[i] and 'duplicate' or 'conflict'
  end
  if route.verdict then return route.verdict end
  local items, bytes, tokens = tonumber(args.items[i]), tonumber(args.bytes[i]), route.named and tonumber(args.tokens[i])
  local refused = refusal(route, items, bytes, tokens)
  if refused then
    route.refused = route.refused + 1
    return refused
  end
  accept(route, i, key, ARGV[i + 1])
  charge(route, items, bytes, tokens)
  accepted[key], route.accepted, route.arrived = true, route.accepted + 1, route.arrived + items
  return 'accepted'
end

expire_overdue()
for _, route in ipairs(args.routes) do prepare(route) end
-- Redis keeps a small sorted set as a flat list, which each insertion walks. A member of over 64 bytes makes it a skip
-- list instead, so one stands among the deadlines while many are added.
local long_member = #args.id >= MANY and args.routes[1].deadline and string.rep('\t', 65)
if long_member then call('ZADD', DEADLINES, 'inf', long_member) end
local verdicts = {}
for i = 1, #args.id do verdicts[i] = admit(i) end
for _, route in ipairs(args.routes) do
  if route.upload then call('UNLINK', PIECES .. route.upload.name) end -- unless it has become a record
  if not route.verdict then
    tally(COUNTERS .. model_queue(route.queue), 'accepted', route.accepted)
    tally(COUNTERS .. model_queue(route.queue), 'refused', route.refused)
    tally_recent(route.queue, 'arrived', route.arrived)
  end
end
flush()
if long_member then call('ZREM', DEADLINES, long_member) end
return verdicts
