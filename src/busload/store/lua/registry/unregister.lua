-- Take a model out of the registry, with its versions and aliases. If it was the default, there is then none.
-- In:  {queue, owner?, fail?: {code, message}, only_if_never_loaded?, pass?}. With `fail`, its waiting requests fail.
--      `owner` is the calling worker, which does not count as serving the model.
-- Out: ["removed"], ["kept"], ["served", workers], ["waiting", requests], or ["again", the next `pass` as JSON].

local queue = args.queue
local entry = registry_entry(queue)
if not entry then return { 'removed' } end
local model = cjson.decode(entry)
if args.only_if_never_loaded and model.fingerprint ~= cjson.null then return { 'kept' } end

local serving = 0
for owner, worker in pairs(live_workers()) do
  if worker.queue == queue and owner ~= args.owner then serving = serving + 1 end
end
if serving > 0 then return { 'served', serving } end

local function count(field, list) return tonumber(call('HGET', QUOTA .. queue, field .. list.number)) or 0 end

-- A stock message may stay in the default tenant's list for a later worker, but not in one that none would look at.
local function must_go(list, record) return record.bytes or list.tenant_number > 0 end

local function waiting_in(list)
  if list.tenant_number > 0 then return contents_of({ list }).length end
  return math.min(count('listed:', list), call('LLEN', list.key))
end

-- Open requests are in a lane, or under the lease of a worker that has died.
local orphans, in_line, own_lists = {}, 0, all_lists_of(queue)
for _, owner in ipairs(call('ZRANGE', LEASES, '-inf', now, 'BYSCORE')) do
  for _, record in ipairs(held_by(owner)) do
    if model_queue(record.queue) == queue and record.bytes then orphans[#orphans + 1] = record end
  end
end
for _, list in ipairs(own_lists) do in_line = in_line + waiting_in(list) end
local versions = versions_of(queue)
for fingerprint in pairs(versions) do
  in_line = in_line + contents_of((all_lists_of(pinned_queue(queue, fingerprint)))).length
end
if #orphans + in_line > 0 and not args.fail then return { 'waiting', #orphans + in_line } end

local function fail(record) abort(record, 'failed', args.fail.code, args.fail.message) end
for _, record in ipairs(orphans) do fail(record) end
flush()

-- Where the pass over the lists has come to, and whether it has removed anything.
local pass = args.pass or { list = 1, from = 0 }

local function unwanted(list, message)
  local record = load(identify(message) or '')
  local waits = record and must_go(list, record) and record.state == 'queued' and message_of(record) == message
  if waits then
    count_listed(record, -1)
    record.state = 'popped'
    fail(record)
  elseif not discard(list, message) then
    return false
  end
  pass.removed = true
  return true
end

for place = pass.list, #own_lists do
  local list = own_lists[place]
  if waiting_in(list) + count('listed:', list) + count('withdrawn:', list) > 0 then
    local from, ended = sweep(list, place == pass.list and pass.from or 0, SWEEP_PAGE, unwanted)
    pass.list, pass.from = ended and place + 1 or place, ended and 0 or from
    return flush({ 'again', cjson.encode(pass) })
  end
end
-- The lists can change between two calls, so only a pass that finds nothing proves them clear.
if pass.removed then return { 'again', cjson.encode({ list = 1, from = 0 }) } end
for _, list in ipairs(own_lists) do tidy(list, SWEEP_PAGE, 0) end
local why = args.fail or { code = 'model_not_found', message = 'its model was removed' }
for fingerprint in pairs(versions) do
  if not give_up(pinned_queue(queue, fingerprint), why.code, why.message) then return { 'again', cjson.encode(pass) } end
end

for alias in pairs(aliases_of(queue)) do call('HDEL', ALIASES, alias) end
call('HDEL', CURRENT, queue)
call('HDEL', MODELS, queue)
call('HDEL', LATER_MODELS, queue)
call('DEL', QUOTA .. queue, COUNTERS .. queue, USAGE_TOTALS .. queue)
for lane = 0, LANES - 1 do call('DEL', shares_key(queue, lane)) end
if call('HGET', DEFAULTS, model.kind) == model.name then
  if not args.only_if_never_loaded then
    choose_default(model.kind, nil)
  elseif call('HEXISTS', DEFAULT_RANKS, model.kind) == 0 then
    call('HDEL', DEFAULTS, model.kind) -- no model of the kind has ever loaded, so the next is the first
  end
end
return { 'removed' }
