-- The versions behind a model's name. Only the current one reads the name's queue, and each reads its pinned queue.

local GIVE_UP_PAGE, COME_BACK_MS = 1000, 10000

-- The rank of a choice that replaces this one. After a failover, Redis's clock may be behind the one that made it.
local function rank_after(choice) return math.max(now, choice.rank + 1) end

-- By fingerprint, the entries of a model's versions.
local function versions_of(queue)
  local fields, prefix, found = call('HGETALL', VERSIONS), pinned_queue(queue, ''), {}
  for i = 1, #fields, 2 do
    if string.sub(fields[i], 1, #prefix) == prefix then found[string.sub(fields[i], #prefix + 1)] = fields[i + 1] end
  end
  return found
end

-- By the queue that each would have, a model's aliases.
local function aliases_of(queue)
  local fields, of_kind, found = call('HGETALL', ALIASES), string.match(queue, '^.-%..-%.'), {}
  for i = 1, #fields, 2 do
    if string.sub(fields[i], 1, #of_kind) == of_kind and of_kind .. fields[i + 1] == queue then
      found[fields[i]] = fields[i + 1]
    end
  end
  return found
end

-- Begin a version's wait for a worker anew. Returns false if the version is unknown.
local function put_off_giving_up(queue, fingerprint)
  local pinned = pinned_queue(queue, fingerprint)
  local entry = call('HGET', VERSIONS, pinned)
  if not entry then return false end
  call('ZADD', GIVE_UP, now + 1000 * (cjson.decode(entry).version_wait or VERSION_WAIT), pinned)
  return true
end

local function choose(queue, choice)
  local before = call('HGET', CURRENT, queue)
  if before then
    local fingerprint = cjson.decode(before).fingerprint
    call('HDEL', QUOTA .. queue, 'current:' .. fingerprint)
    put_off_giving_up(queue, fingerprint)
  end
  call('HSET', CURRENT, queue, cjson.encode(choice))
  call('HSET', QUOTA .. queue, 'current:' .. choice.fingerprint, '1')
  local entry = call('HGET', VERSIONS, pinned_queue(queue, choice.fingerprint))
  for _, key in ipairs({ MODELS, LATER_MODELS }) do
    if entry and call('HEXISTS', key, queue) == 1 then call('HSET', key, queue, entry) end
  end
  call('PUBLISH', WORK .. queue, '')
  return choice
end

-- Which version is current: {fingerprint, rank, pinned, unpinned?, safe_until?}, or nil until one has loaded.
-- `rank` is as in DEFAULT_RANKS. Vectors are stored and compared, so an embedding model is pinned until it is `unpinned`.
local function choice_of(queue)
  local stored = call('HGET', CURRENT, queue)
  local choice = stored and cjson.decode(stored)
  if not choice then
    -- The first version to load is the one in the name's entry.
    local entry = registry_entry(queue)
    local fingerprint = entry and cjson.decode(entry).fingerprint
    if type(fingerprint) ~= 'string' then return nil end
    call('HSETNX', VERSIONS, pinned_queue(queue, fingerprint), entry)
    choice = choose(queue, { fingerprint = fingerprint, rank = -now })
  end
  choice.pinned = choice.pinned or (string.match(queue, '^.-%.(.-)%.') == 'embed' and not choice.unpinned)
  return choice
end

-- Make a version current by a new choice, which keeps the pin of the last.
local function promote(queue, last, fingerprint)
  return choose(queue, { fingerprint = fingerprint, rank = rank_after(last), pinned = last.pinned, unpinned = last.unpinned })
end

-- A model's workers that are neither stopping nor known to be dead. A lapsed lease may only show an outage of Redis.
local function staying_workers(queue)
  local found = {}
  for _, described in ipairs(call('HVALS', WORKERS)) do
    local worker = cjson.decode(described)
    if worker.queue == queue and worker.state ~= 'stopping' then found[#found + 1] = worker end
  end
  return found
end

-- Move a running request to the back of a version's pinned queue. Returns false if there is no such version.
local function pass_on(record, fingerprint)
  local from, pinned = record.list, pinned_queue(model_queue(record.queue), fingerprint)
  if call('HEXISTS', VERSIONS, pinned) == 0 then return false end
  local to = opened_list(pinned, from.lane, tenant_of(from), math.floor(from.number % LISTS_PER_TENANT / LANES) + 1)
  let_go(record)
  if record.bytes then
    from.items, from.bytes = from.items - record.items, from.bytes - record.bytes
    to.items, to.bytes, to.listed = to.items + record.items, to.bytes + record.bytes, to.listed + 1
  end
  call('HSET', record.key, 'state', 'queued', 'queue', pinned, 'lane', to.number)
  push(to, message_of(record))
  return true
end

-- Fail a page of what waits for a version that has no worker. Once nothing does, forget it, and return true.
local function give_up(pinned, code, why)
  local left = GIVE_UP_PAGE
  local function fail(record)
    if record and record.queue == pinned and is_open(record) then abort(record, 'failed', code, why) end
  end
  for _, owner in ipairs(call('ZRANGE', LEASES, '-inf', now, 'BYSCORE')) do
    for _, record in ipairs(held_by(owner)) do fail(record) end
  end
  for _, list in ipairs((all_lists_of(pinned))) do
    while left > 0 and call('EXISTS', list.key) == 1 do
      local message = call('RPOP', list.key)
      local record = not discard(list, message) and load(identify(message) or '')
      if record and record.state == 'queued' then
        count_listed(record, -1)
        record.state = 'popped'
        fail(record)
      end
      left = left - 1
    end
  end
  flush()
  if left == 0 then return false end
  call('HDEL', VERSIONS, pinned)
  call('ZREM', GIVE_UP, pinned)
  call('DEL', QUOTA .. pinned)
  for lane = 0, LANES - 1 do call('DEL', shares_key(pinned, lane)) end
  return true
end

-- Give up the versions whose wait for a worker is over. The current one is waited for without end.
-- After an outage of Redis, a version's workers get time to come back.
local function give_up_overdue(attended_since)
  for _, pinned in ipairs(call('ZRANGE', GIVE_UP, '-inf', now, 'BYSCORE', 'LIMIT', 0, 4)) do
    local choice, entry = choice_of(model_queue(pinned)), call('HGET', VERSIONS, pinned)
    local model = entry and cjson.decode(entry)
    local wait = model and model.version_wait or VERSION_WAIT
    if not model or (choice and choice.fingerprint == model.fingerprint) then
      call('ZREM', GIVE_UP, pinned)
    elseif now - attended_since >= math.min(1000 * wait, COME_BACK_MS) then
      local why = string.format("the request needs the version %s of '%s', which is not current and has had no worker for %g s",
        model.fingerprint, model.name, wait)
      give_up(pinned, 'fingerprint_mismatch', why)
    end
  end
end
