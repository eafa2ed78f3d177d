-- Which commands this user may not run. It runs none of them.
-- In:  a list of commands, each a list of words.
-- Out: the positions of those that are denied, from 0.

local denied = {}
for position, command in ipairs(cjson.decode(ARGV[1])) do
  -- It raises for a command that the server has renamed or removed.
  local known, allowed = pcall(redis.acl_check_cmd, unpack(command))
  if not (known and allowed) then denied[#denied + 1] = position - 1 end
end
return denied
