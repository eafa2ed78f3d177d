-- Accept requests: drop repeats, check the limits, and push the messages.
-- In:  [{route, requests: [[id, digest, items, bytes, tokens]]}], and a message for each request.
--      A route is what some requests have in common, as in store/admission.py.
-- Out: for each request, "accepted", "duplicate", "conflict" or "stale" (the caller must try again with a fresh
--      catalog and fresh uploads); or a refusal as in lib/limits.lua, followed by whether tenants share the lane.
--
-- Redis refuses this script when it is full. The caller then runs it with REDIS_FULL set and no messages, since a
-- request that is being sent again may have been accepted already.

#include prelude
#include flush
#include due
#include limits

local verdicts = {}

local function has_lost_uploads(route)
  return route.uploads and call('EXISTS', unpack(route.uploads)) < #route.uploads
end

-- Make a request's uploads its blobs. Returns the stub that stands in line for it.
local function attach(record, route)
  for number, upload in ipairs(route.uploads) do
    call('RENAME', upload, blob_key(record.id, number))
    call('PERSIST', blob_key(record.id, number))
  end
  record.blobs, record.retains, record.size = #route.uploads, route.retains, call('STRLEN', blob_key(record.id, 1))
  return stub_of(record)
end

local function admit_all(route, requests)
  local line = line_named(route.line)
  local is_full = $REDIS_FULL or route.found_no_room
  local is_outdated = is_stale(route.generation) or (not is_full and has_lost_uploads(route))
  local limits, is_shared = limits_on(line, route)
  local deadline, history = route.expires and now + route.expires, route.streams and replid() or nil
  local accepted, refused, items = 0, 0, 0

  local function admit(record, message)
    local known = load(record.id)
    if known then return known.life ~= 'stock' and known.digest == record.digest and 'duplicate' or 'conflict' end
    -- Some other Celery task may have the id that a caller chose.
    if not route.has_random_id and call('EXISTS', $RESULT .. record.id) == 1 then return 'conflict' end
    if is_outdated then return 'stale' end
    local exceeded, over = first_exceeded(limits, record, route.may_hold)
    if exceeded or is_full then
      refused = refused + 1
      local verdict = exceeded and refusal(line, route, limits, exceeded, over)
        or { 'memory', drain_time(line, record.items + line.account.items / 10), {} }
      verdict[4] = is_shared
      return verdict
    end
    use(limits, record)
    push_back(line, route.uploads and attach(record, route) or message)
    enter(line, record)
    accepted, items = accepted + 1, items + record.items
    return 'accepted'
  end

  for _, request in ipairs(requests) do
    local message = ARGV[#verdicts + 2] or ''
    verdicts[#verdicts + 1] = admit({
      id = request[1], digest = request[2], items = request[3], bytes = request[4], tokens = request[5],
      state = 'queued', line = line.name, life = route.life, size = #message, arrived = now, deadline = deadline,
      ttl = route.ttl, watchers = route.watcher, replid = history,
    }, message)
  end
  add_to_sums(line)
  tally_total(line.queue, 'accepted', accepted)
  tally_total(line.queue, 'refused', refused)
  tally_recent(line.queue, 'arrived', items)
  if route.uploads then call('UNLINK', unpack(route.uploads)) end -- unless they have become blobs
end

run_timers()
for _, line in ipairs(lines) do add_to_sums(line) end

local ids = {}
for _, run in ipairs(args) do
  for _, request in ipairs(run.requests) do ids[#ids + 1] = request[1] end
end
preload(ids)
for _, run in ipairs(args) do admit_all(run.route, run.requests) end
return flush(verdicts)
