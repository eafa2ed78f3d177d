-- The requests that are first in a lane's lines.

#include tidy

local MAX_TENANTS, MAX_TRIMMED = 16, 16

-- Their records: of the default tenant's line, and of those of the tenants that are last in turn. A stock message has
-- none. Dead messages ahead of them are dropped, so read the lane's account afterwards.
local function fronts_of(queue, lane)
  local tenants, fronts = call('ZRANGE', shares_key(queue, lane), 0, MAX_TENANTS - 1, 'REV'), {}
  table.insert(tenants, $DEFAULT_TENANT)
  for _, tenant in ipairs(tenants) do
    local line = line_of(queue, lane, tenant)
    local _, id = identify(line.account.queued > 0 and trim(line, MAX_TRIMMED) or '')
    if id then fronts[#fronts + 1] = load(id) end
    add_to_sums(line)
  end
  return fronts
end
