-- Taking dead messages out of line, and the sweep that also sorts stock Celery's.

#include states

local SWEPT = 'busload:swept'
local MAX_SWEEP_BYTES = 2 * 1024 * 1024

-- The record that a message with this digest and id stands in line for, or nil if the message is dead.
local function waiting_record(line, digest, id)
  local record = load(id)
  -- Another line's request is not expired here, since `flush` may have written that line already.
  if record and record.line == line.name and record.digest == digest and current(id).state == 'queued' then
    return record
  end
end

-- A dead message is leaving its list.
local function uncount_dead(line, message)
  local account = line.account
  account.dead = math.max(0, account.dead - 1)
  account.dead_bytes = account.dead > 0 and math.max(0, account.dead_bytes - #message) or 0
end

-- Whether a message is dead. If so, the caller must remove it.
local function discard(line, message)
  local digest, id = identify(message)
  if not id or waiting_record(line, digest, id) then return false end
  uncount_dead(line, message)
  return true
end

-- Look at about `most` messages from where the account's `cursor` stands, and remove those that `is_unwanted`.
-- Returns true at the end of the list.
local function sweep(line, cursor, most, is_unwanted)
  local size = stock_in(line) > 0 and 16 or 128 -- nothing bounds the size of a stock message
  local bytes = 0
  for _ = 1, math.ceil(most / size) do
    local from, removed = line.account[cursor], 0
    local page = call('LRANGE', line.list, -from - size, -from - 1)
    for i = #page, 1, -1 do
      bytes = bytes + #page[i]
      if is_unwanted(line, page[i]) then
        call('LSET', line.list, i - #page - from - 1, SWEPT)
        removed = removed + 1
      end
    end
    if removed > 0 then
      local is_nearer_the_front = from < call('LLEN', line.list) / 2
      call('LREM', line.list, is_nearer_the_front and -removed or removed, SWEPT)
      note_removed(line, removed)
    end
    line.account[cursor] = from + #page - removed
    if #page < size then return true end
    if bytes > MAX_SWEEP_BYTES then break end
  end
  return false
end

-- Drop up to `most` dead messages from the front. Returns the message that is then first, if it is not dead.
local function trim(line, most)
  for _ = 1, most do
    local message = call('LINDEX', line.list, '-1')
    if not (message and discard(line, message)) then return message end
    drop_front(line, 1)
  end
end

local function is_all_dead(line) return line.account.dead > 0 and line.account.queued == 0 and stock_in(line) == 0 end

-- A claim drops the dead messages that it meets. This keeps them from piling up meanwhile, at a cost in proportion to
-- those that this script has added.
local function tidy(line)
  local account, most = line.account, 3 * line.newly_dead
  if most > 0 and account.dead > 0 and not is_all_dead(line) then
    trim(line, most)
    if account.dead_bytes > account.bytes and sweep(line, 'swept', most, discard) then account.swept = 0 end
  end
  -- Only a push to an empty list is announced, so none may be left with nothing but dead messages.
  if is_all_dead(line) then
    -- If someone has purged the list by hand, the counts are too high, and what it holds is stock Celery's.
    local agrees = call('LLEN', line.list) == account.dead and identify(call('LINDEX', line.list, '0'))
    if agrees then call('UNLINK', line.list) end
    account.dead, account.dead_bytes, account.swept, account.sorted = 0, 0, 0, 0
  end
end
