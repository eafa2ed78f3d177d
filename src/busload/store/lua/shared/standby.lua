-- What a renewal does for its model's versions and aliases, and how choices return after Redis has lost them.

local MAX_FORWARDED = 1000

-- Workers and gateways remember what was chosen. Between two memories, the higher rank wins.
-- A default with no name is the choice to have none.
local function restore_default(kind, remembered)
  local rank = tonumber(call('HGET', DEFAULT_RANKS, kind))
  if rank and rank >= remembered.rank then return end
  call('HSET', DEFAULT_RANKS, kind, remembered.rank)
  if remembered.name then call('HSET', DEFAULTS, kind, remembered.name) else call('HDEL', DEFAULTS, kind) end
end

local function choose_default(kind, name)
  restore_default(kind, { name = name, rank = rank_after({ rank = call('HGET', DEFAULT_RANKS, kind) or 0 }) })
end

-- The current version's workers then have a lease in which to come back.
local function restore(queue, remembered, lease)
  local choice, old = choice_of(queue), remembered.choice
  if choice and choice.rank >= old.rank then return end
  for alias, name in pairs(remembered.aliases) do call('HSETNX', ALIASES, alias, name) end
  if remembered.entry then call('HSETNX', VERSIONS, pinned_queue(queue, old.fingerprint), remembered.entry) end
  old.safe_until = now + lease
  choose(queue, old)
end

-- The version to promote, if the current one has no worker: of those that are ready, the last to have started one.
local function successor(queue, choice)
  if choice.pinned or now < (choice.safe_until or 0) then return nil end
  local versions, newest = versions_of(queue), nil
  for _, worker in ipairs(staying_workers(queue)) do
    if worker.fingerprint == choice.fingerprint then return nil end
    local entry = worker.state == 'ready' and versions[worker.fingerprint]
    local model = entry and cjson.decode(entry)
    if model and not (newest and newest.created >= model.created) then newest = model end
  end
  return newest and newest.fingerprint
end

-- Stock Celery knows nothing of aliases, and sends to the queue that the name would have.
local function forward(alias, queue)
  local lanes = {}
  for lane = 0, LANES - 1 do lanes[lane + 1] = list_key(alias, lane) end
  if call('EXISTS', unpack(lanes)) == 0 or registry_entry(alias) then return end
  for lane = 0, LANES - 1 do
    for _ = 1, math.min(call('LLEN', lanes[lane + 1]), MAX_FORWARDED) do
      call('LMOVE', lanes[lane + 1], list_key(queue, lane), 'RIGHT', 'LEFT')
    end
  end
  call('PUBLISH', WORK .. queue, '')
end

-- For a worker that has loaded a version of a model. Returns what it should remember, and whether its version is known.
local function keep_versions(queue, fingerprint, remembered, lease)
  if remembered then restore(queue, remembered, lease) end
  local is_known, choice = put_off_giving_up(queue, fingerprint), choice_of(queue)
  if not choice then return nil, false end
  local promoted = choice.fingerprint ~= fingerprint and successor(queue, choice)
  if promoted then choice = promote(queue, choice, promoted) end
  local aliases = aliases_of(queue)
  for alias in pairs(aliases) do forward(alias, queue) end
  local entry = call('HGET', VERSIONS, pinned_queue(queue, choice.fingerprint))
  return { choice = choice, entry = entry, aliases = aliases }, is_known
end
