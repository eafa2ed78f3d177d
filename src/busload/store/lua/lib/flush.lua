-- How every script ends that may change a request.

#include tidy

-- Write all that was gathered, and return the reply.
local function flush(reply)
  write_pushes()
  for _, line in ipairs(lines) do
    tidy(line)
    write_usage(line)
    write_kept(line)
    add_to_sums(line)
  end
  write_accounts()
  write_meters()
  write_records()
  write_gathered()
  write_alarms()
  return reply
end
