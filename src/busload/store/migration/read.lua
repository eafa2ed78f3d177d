-- Run groups of commands that read, until the reply is large enough.
-- In:  [[command]], where a command is a list of words.
-- Out: for the first group at least, its replies; or nil if a key is no longer of the type that it was.

local MAX_BYTES = 1024 * 1024

local bytes = 0

local function read(commands)
  local replies = {}
  for i, command in ipairs(commands) do
    local reply = redis.pcall(unpack(command))
    if type(reply) == 'table' and reply.err then
      assert(string.find(reply.err, 'WRONGTYPE'), reply.err)
      return false
    end
    for _, part in ipairs(type(reply) == 'table' and reply or { reply }) do bytes = bytes + #tostring(part) end
    replies[i] = reply
  end
  return replies
end

local groups = {}
for i, commands in ipairs(cjson.decode(ARGV[1])) do
  groups[i] = read(commands)
  if bytes > MAX_BYTES then break end
end
return groups
