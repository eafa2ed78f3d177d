-- A line is one tenant's list in one lane of a queue. Its name is "LANE TENANT QUEUE".
--
-- Its account counts:
--   queued, running, delayed    its open requests, by state
--   items, bytes                what admission charged for those
--   kept                        the bytes of its results that wait to be collected
--   dead, dead_bytes            the messages in the list whose requests have ended
--   swept, sorted               how far from the front each of the searches in tidy.lua has come
-- The lane's account sums its lines', and so do the tenant's and the fleet's.

#include writes

local LANES = 4
local LANE_SUMS = { 'queued', 'running', 'delayed', 'items', 'bytes', 'kept' }
local FLEET_SUMS = { 'delayed', 'items', 'bytes', 'kept' }

-- By key and field, the accounts that were read, and each as it was stored.
local accounts, stored_accounts = {}, {}

local function account_at(key, field)
  local known = branch(accounts, key)
  if not known[field] then
    local stored = call('HGET', key, field) or '{}'
    known[field] = counts(cjson.decode(stored))
    stored_accounts[known[field]] = stored
  end
  return known[field]
end

local function lane_account(line) return account_at(line.accounts_key, text(line.lane)) end
local function tenant_account(line) return account_at($ACCOUNTS, line.tenant) end
local function fleet_account() return account_at($ACCOUNTS, $FLEET_ACCOUNT) end

local function list_key(queue, lane, tenant)
  if tenant ~= $DEFAULT_TENANT then return queue_key(queue, 'line:' .. text(lane) .. ':' .. tenant) end
  return lane == 0 and queue or queue .. $LANE_SEPARATOR .. text(lane * 3)
end

local function shares_key(queue, lane) return queue_key(queue, 'shares:' .. text(lane)) end

-- The lines that this script has met: in order, and by name.
local lines, lines_by_name = {}, {}

local function parse_line(name)
  local lane, tenant, queue = string.match(name, '^(%d) (%S+) (.+)$')
  return queue, tonumber(lane), tenant
end

local function queue_of(record) return (parse_line(record.line)) end

local function line_named(name)
  if lines_by_name[name] then return lines_by_name[name] end
  local queue, lane, tenant = parse_line(name)
  local accounts_key = queue_key(queue, 'accounts')
  local account = account_at(accounts_key, text(lane) .. ':' .. tenant)
  local line = {
    name = name, queue = queue, lane = lane, tenant = tenant, list = list_key(queue, lane, tenant),
    account = account, accounts_key = accounts_key,
    summed = counts(cjson.decode(stored_accounts[account])), -- the account, as far as the sums know it
    pushed = {}, usage = counts(), estimates = counts(), newly_kept = counts(), newly_dead = 0,
  }
  lines[#lines + 1], lines_by_name[name] = line, line
  return line
end

local function line_of(queue, lane, tenant) return line_named(text(lane) .. ' ' .. tenant .. ' ' .. queue) end

-- Bring the lane's, the tenant's and the fleet's accounts up to date with a line's.
local function add_to_sums(line)
  local function add(fields, account_for)
    for _, field in ipairs(fields) do
      local change = line.account[field] - line.summed[field]
      if change ~= 0 then
        local sums = account_for(line)
        sums[field] = sums[field] + change
      end
    end
  end
  add(LANE_SUMS, lane_account)
  add(FLEET_SUMS, tenant_account)
  add(FLEET_SUMS, fleet_account)
  for field, count in pairs(line.account) do line.summed[field] = count end
end

local function write_accounts()
  for key, by_field in pairs(accounts) do
    for field, account in pairs(by_field) do
      for name, count in pairs(account) do
        if count == 0 then account[name] = nil end
      end
      local packed = cjson.encode(account)
      if packed ~= stored_accounts[account] then
        if next(account) then gather('HSET', key, field, packed) else gather('HDEL', key, field) end
      end
    end
  end
end

-- How many messages in a line stock Celery has pushed, and no script has yet given a record.
local function stock_in(line)
  if line.tenant ~= $DEFAULT_TENANT then return 0 end
  return math.max(0, call('LLEN', line.list) + #line.pushed - line.account.queued - line.account.dead)
end

-- A tenant joins a lane's shares at the lowest count there, so being idle saves nothing up.
local function join_shares(line)
  local shares = shares_key(line.queue, line.lane)
  call('ZADD', shares, 'NX', call('ZRANGE', shares, '0', '0', 'WITHSCORES')[2] or '0', line.tenant)
end

-- A line has stopped being empty. Stock Celery fills the default tenant's without a word, so a claim looks at those.
local function announce(line)
  if line.tenant ~= $DEFAULT_TENANT then
    join_shares(line)
    call('SADD', $TENANTS_SEEN, line.tenant)
  end
  call('PUBLISH', $WORK .. line.queue, line.tenant)
end

local function push_back(line, message) line.pushed[#line.pushed + 1] = message end

local function push_front(line, message)
  if call('RPUSH', line.list, message) == 1 then announce(line) end
end

local function write_pushes()
  for _, line in ipairs(lines) do
    if #line.pushed > 0 then
      if call_in_parts('LPUSH', line.list, line.pushed) == #line.pushed then announce(line) end
      line.pushed = {}
    end
  end
end

-- So many messages have left the list, perhaps from ahead of where a search has come.
local function note_removed(line, count)
  local account = line.account
  account.swept, account.sorted = math.max(0, account.swept - count), math.max(0, account.sorted - count)
end

local function drop_front(line, count)
  call('LTRIM', line.list, '0', text(-count - 1))
  note_removed(line, count)
end
