-- What requests were admitted as, to know their repeats.
-- In:  [id]
-- Out: for each, its digest, or nil.

local digests = {}
for i, id in ipairs(args) do digests[i] = call('HGET', RECORD .. id, 'digest') end
return digests
