-- Do what is due in any queue. Workers, waiting callers and surveys all call it, since any may be the only one.
-- In:  [{gap?: the longest that its caller goes between two calls}]
-- Out: for each, {more: whether more may be due, unwanted: [queue], attended: for how long without a gap}.
--      An `unwanted` queue's time is up, and only this caller hears of it for a while.

#include prelude
#include flush
#include attendance
#include due

local TELL_AGAIN_MS, MAX_QUEUES = 1000, 16

local report = { more = run_timers(), attended = now - attend(args[1].gap) }
report.unwanted = call('ZRANGE', $QUEUES, '-inf', text(now), 'BYSCORE', 'LIMIT', 0, MAX_QUEUES)
report.more = report.more or #report.unwanted == MAX_QUEUES
for _, queue in ipairs(report.unwanted) do call('ZADD', $QUEUES, text(now + TELL_AGAIN_MS), queue) end

local reports = {}
for i = 1, #args do reports[i] = cjson.encode(report) end
return flush(reports)
