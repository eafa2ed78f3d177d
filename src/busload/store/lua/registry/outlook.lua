-- Whether a version can be counted on to answer a model's next requests.
-- In:  [{queue, fingerprint}]
-- Out: for each, an `Outlook` of store/registry.py.

local workers = live_workers()

-- A worker renews at least eight times in a lease, so one that is this silent may be dead.
local function is_silent(worker) return now - worker.renewed > worker.lease / 5 end

local function outlook(query)
  local choice = choice_of(query.queue)
  if not choice then return 'changing' end
  if choice.fingerprint ~= query.fingerprint then return 'replaced' end
  local may_come, stands_by = false, false
  for _, worker in pairs(workers) do
    if worker.queue == query.queue and worker.state ~= 'stopping' then
      local serves = worker.fingerprint == query.fingerprint
      if serves and not is_silent(worker) then return 'settled' end
      if serves or not worker.fingerprint or not choice.pinned then may_come = true else stands_by = true end
    end
  end
  return may_come and 'changing' or stands_by and 'only standbys' or 'no worker'
end

local replies = {}
for i, query in ipairs(args) do replies[i] = outlook(query) end
return replies
