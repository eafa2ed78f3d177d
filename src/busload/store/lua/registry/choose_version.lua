-- Promote a version, or pin or unpin the current one.
-- In:  {queue, fingerprint?, pinned?}
-- Out: ["chosen", its fingerprint], ["not loaded"] or ["no worker"].

local choice = choice_of(args.queue)
if not choice then return { 'not loaded' } end

local function is_served(fingerprint)
  for _, worker in pairs(live_workers()) do
    if worker.queue == args.queue and worker.state == 'ready' and worker.fingerprint == fingerprint then return true end
  end
  return false
end

local fingerprint = args.fingerprint or choice.fingerprint
if fingerprint ~= choice.fingerprint and not is_served(fingerprint) then return { 'no worker' } end

if args.pinned ~= nil then choice.pinned, choice.unpinned = args.pinned, not args.pinned end
promote(args.queue, choice, fingerprint)
return { 'chosen', fingerprint }
