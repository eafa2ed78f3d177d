-- Take a step of the migration, unless something has changed since it was planned.
-- In:  {expect: [[command, its reply]], renames: [[from, to]], run: [command], requests: [{line?, record?, eta?}]},
--      and then a value for each word of `run` that is true, and the message of each request that has a `line` and no blob.
--      Those go to the front of their lines, one after another.
-- Out: 1 if it was taken.

#include prelude
#include flush

for _, expected in ipairs(args.expect) do
  if redis.pcall(unpack(expected[1])) ~= expected[2] then return 0 end
end

local values_taken = 0

local function next_value()
  values_taken = values_taken + 1
  return ARGV[values_taken + 1]
end

local function add_delayed(record, eta)
  local line = line_named(record.line)
  enter(line, record)
  record.state = 'delayed'
  line.account.queued, line.account.delayed = line.account.queued - 1, line.account.delayed + 1
  set_timer(line.queue, 'wake ' .. record.id, eta)
end

local function add_final(record)
  local size = record.line and record.expires and call('STRLEN', $RESULT .. record.id) or 0
  if size > 0 then keep_result(line_named(record.line), record, size) end
end

local function add(request)
  local record = request.record
  if request.line then
    local line = line_named(request.line)
    push_front(line, record and record.blobs and stub_of(record) or next_value())
    if record then enter(line, record) end
    return
  end
  if request.eta then add_delayed(record, request.eta) else add_final(record) end
  save(record)
end

for _, names in ipairs(args.renames) do
  if call('EXISTS', names[1]) == 1 then call('RENAME', names[1], names[2]) end
end
for _, command in ipairs(args.run) do
  for i, word in ipairs(command) do
    if word == true then command[i] = next_value() end
  end
  call(unpack(command))
end
for _, request in ipairs(args.requests) do add(request) end
return flush(1)
