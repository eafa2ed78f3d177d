-- Whether a version can be counted on to answer a model's next requests.
-- In:  [{queue, fingerprint}]
-- Out: for each, "settled" if it is current, and has a worker or a pin; "no worker" if the model has none that stays;
--      or else "changing".

local workers = live_workers()

-- A worker renews at least eight times in a lease, so one that is this silent may be dead.
local function is_silent(worker) return now - worker.renewed > worker.lease / 5 end

local function outlook(query)
  local choice, found = mended_choice(query.queue), 'no worker'
  if not choice or choice.fingerprint ~= query.fingerprint then return 'changing' end
  if choice.pinned then return 'settled' end
  for _, worker in pairs(workers) do
    if worker.queue == query.queue and worker.state ~= 'stopping' then
      -- A worker of format version 1 never names its version, but makes it current before it is ready.
      local serves = worker.fingerprint == query.fingerprint or (not worker.version and worker.state == 'ready')
      if serves and not is_silent(worker) then return 'settled' end
      found = 'changing'
    end
  end
  return found
end

local replies = {}
for i, query in ipairs(args) do replies[i] = outlook(query) end
return replies
