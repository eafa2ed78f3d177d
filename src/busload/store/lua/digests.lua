-- What requests were admitted as, to know their repeats.
-- In:  [id]
-- Out: for each, [its digest, its queue], with nil for what it lacks.

local digests = {}
for i, id in ipairs(args) do digests[i] = call('HMGET', RECORD .. id, 'digest', 'queue') end
return digests
