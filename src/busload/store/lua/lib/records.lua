-- Reading and writing records, whose fields store/records.py describes, and telling those who watch them.

#include packing
#include writes

local OPEN = { queued = true, delayed = true, running = true }

-- By id: each record as it is stored, or false if there is none; the records that were decoded; and those to write.
local packed, records, changed = {}, {}, {}

-- Read many at once, ahead of `load`.
local function preload(ids)
  for first = 1, #ids, 1000 do
    local keys = {}
    for i = first, math.min(first + 999, #ids) do keys[i - first + 1] = $RECORD .. ids[i] end
    for i, found in ipairs(call('MGET', unpack(keys))) do
      local id = ids[first + i - 1]
      if packed[id] == nil then packed[id] = found end
    end
  end
end

local function load(id)
  if not records[id] then
    if packed[id] == nil then preload({ id }) end
    records[id] = packed[id] and unpack_record(packed[id]) or nil
  end
  return records[id]
end

local function save(record)
  local id = record.id
  packed[id], records[id], changed[id] = pack_record(record), record, record
end

-- By a record's `watchers`, the news of each request.
local notices = {}

local function notify(record, news)
  if record.watchers then branch(notices, record.watchers)[record.id] = news end
end

local function write_records()
  local lasting, count = {}, 0
  for id, record in pairs(changed) do
    if record.expires then
      call('SET', $RECORD .. id, packed[id], 'PXAT', text(record.expires))
    else
      lasting[count + 1], lasting[count + 2], count = $RECORD .. id, packed[id], count + 2
    end
  end
  call_in_parts('MSET', nil, lasting)
  for watchers, news in pairs(notices) do
    for watcher in string.gmatch(watchers, '%S+') do call('PUBLISH', $INBOX .. watcher, cjson.encode(news)) end
  end
end

-- What stands in line for a message that is in a blob.
local function stub_of(record) return 'stub ' .. record.digest .. ' ' .. record.id end

-- The digest and the id of a message that has had a record. Nil for one that stock Celery has pushed.
local function identify(message)
  local digest, id = string.match(message, $ADMITTED_PATTERN)
  if id then return digest, id end
  return string.match(message, '^stub (%x*) (.+)$')
end

-- A name for this Redis's history, which a restart or a failover changes. Nil if INFO is denied.
local replication_info

local function replid()
  replication_info = replication_info or redis.pcall('INFO', 'replication')
  return type(replication_info) == 'string' and string.match(replication_info, 'master_replid:(%x+)') or nil
end
