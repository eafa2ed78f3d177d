-- Everything that an operator watches, in one consistent reading.
-- In:  {buckets}: how many five-second buckets of `recent` to add up, the current one included.
-- Out: JSON in the shape of `Survey` in store/survey.py.

local function numbers(key, into)
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do into[fields[i]] = (into[fields[i]] or 0) + fields[i + 1] end
  return into
end

local function lane_of(queues, lane, own_lists)
  local seen = contents_of(own_lists)
  seen.priority, seen.kept_bytes = lane * 3, 0
  for _, queue in ipairs(queues) do
    seen.kept_bytes = seen.kept_bytes + kept_in(kept_key(queue, lane)) + kept_in(kept_key(queue, lane, 'named'))
  end
  for _, list in ipairs(own_lists) do
    local front = call('LINDEX', list.key, -1)
    local record = front and load(identify(front) or '')
    if record and record.state == 'queued' then
      seen.oldest_seconds = math.max(seen.oldest_seconds or 0, (now - record.arrived) / 1000)
    end
  end
  return seen
end

local function lanes_of(queues)
  local by_lane, lanes = {}, {}
  for _, queue in ipairs(queues) do
    for _, list in ipairs(recount(queue)) do
      tidy(list, 256, 1)
      table.insert(branch(by_lane, list.lane), list)
    end
  end
  for lane = 0, LANES - 1 do lanes[lane + 1] = lane_of(queues, lane, by_lane[lane]) end
  return lanes
end

-- By queue, the work that is in no lane and yet needs a worker: a due eta or callback, or a lapsed lease's hand.
local function unattended()
  local counts = {}
  for _, key in ipairs({ DELAYED, OUTBOX }) do
    for _, id in ipairs(call('ZRANGE', key, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1000)) do
      local queue = call('HGET', RECORD .. id, 'queue')
      queue = queue and model_queue(queue)
      if queue then counts[queue] = (counts[queue] or 0) + 1 end
    end
  end
  for _, owner in ipairs(call('ZRANGE', LEASES, '-inf', '(' .. now, 'BYSCORE', 'LIMIT', 0, 1000)) do
    local queue = cjson.decode(call('HGET', WORKERS, owner) or '{}').queue
    if queue then counts[queue] = (counts[queue] or 0) + call('SCARD', HELD .. owner) end
  end
  return counts
end

local function queue_of(queue, model)
  local recent = {}
  for earlier = bucket - args.buckets + 1, bucket do numbers(recent_key(queue, earlier), recent) end
  recent.first_drained = nil
  local choice, queues, versions = choice_of(queue), { queue }, {}
  for fingerprint, entry in pairs(versions_of(queue)) do
    local pinned = pinned_queue(queue, fingerprint)
    table.insert(queues, pinned)
    versions[fingerprint] = { model = cjson.decode(entry), waiting = contents_of((all_lists_of(pinned))).length }
  end
  return {
    model = model, default = call('HGET', DEFAULTS, model.kind) == model.name, lanes = lanes_of(queues),
    pinned = choice and choice.pinned or false, versions = versions, aliases = aliases_of(queue),
    counters = numbers(COUNTERS .. queue, {}), recent = recent,
  }
end

expire_overdue()
give_up_overdue(attend())
local queues, workers = {}, live_workers()
for queue, entry in pairs(registry_entries()) do queues[queue] = queue_of(queue, cjson.decode(entry)) end
for queue, count in pairs(unattended()) do
  if queues[queue] then queues[queue].unattended = count end
end
for owner, worker in pairs(workers) do worker.held = call('SCARD', HELD .. owner) end
return cjson.encode({
  queues = queues, workers = workers, recent_seconds = (now - (bucket - args.buckets + 1) * BUCKET_MS) / 1000,
  delayed = call('ZCARD', DELAYED), callbacks = call('ZCARD', OUTBOX), dead_letters = call('XLEN', DEAD),
})
