-- Adding a dead letter. Their size is counted here, since some hosts deny MEMORY USAGE.

#include writes

local MAX_DEAD_LETTERS, MAX_DEAD_BYTES = 1000, 64 * 1024 * 1024

local function dead_letter(queue, id, reason, detail, message)
  local letters, bytes = call('XLEN', $DEAD), #message + (call('GET', $DEAD_BYTES) or 0)
  while letters > 0 and (letters >= MAX_DEAD_LETTERS or bytes > MAX_DEAD_BYTES) do
    local oldest = call('XRANGE', $DEAD, '-', '+', 'COUNT', 1)[1][2]
    letters, bytes = letters - 1, bytes - #oldest[#oldest] -- its message is its last field
    call('XTRIM', $DEAD, 'MAXLEN', letters)
  end
  call('XADD', $DEAD, '*', 'queue', name_queue(queue), 'id', id, 'reason', reason, 'detail', detail, 'message', message)
  call('SET', $DEAD_BYTES, text(letters > 0 and bytes or #message))
  tally_total(queue, 'dead_lettered', 1)
end
