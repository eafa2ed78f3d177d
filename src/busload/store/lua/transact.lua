-- Run plain commands as one, if others still give the replies on which the caller based them: a compare-and-set.
-- In:  [{expect: [[command, its reply or false]], run: [command]}], where a command is a list of words.
-- Out: for each, the replies of `run`, or nil if something was not as expected.

#include prelude

local function transact(transaction)
  for _, expected in ipairs(transaction.expect) do
    if call(unpack(expected[1])) ~= expected[2] then return false end
  end
  local replies = {}
  for i, command in ipairs(transaction.run) do replies[i] = call(unpack(command)) end
  return replies
end

local outcomes = {}
for i, transaction in ipairs(args) do outcomes[i] = transact(transaction) end
return outcomes
