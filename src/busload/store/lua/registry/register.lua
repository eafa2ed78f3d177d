-- Enter a version of a model. The first version becomes current, and the first model of a kind its default.
-- In:  {queue, kind, since, name, fingerprint or false}, and the entry. Until it has loaded, a worker only reserves
--      the name.
-- Out: "done", or "alias" if that is what the name is.

local queue, fingerprint, entry = args.queue, args.fingerprint, ARGV[2]
if call('HEXISTS', ALIASES, queue) == 1 and not registry_entry(queue) then return 'alias' end

local choice = choice_of(queue)
call('HSETNX', args.since == 1 and MODELS or LATER_MODELS, queue, entry)
if fingerprint then
  call('HSET', VERSIONS, pinned_queue(queue, fingerprint), entry)
  put_off_giving_up(queue, fingerprint)
  choice = choice or { fingerprint = fingerprint, rank = -now }
end
if choice then choose(queue, choice) end

if args.kind ~= 'task' and call('HEXISTS', DEFAULT_RANKS, args.kind) == 0 then
  call('HSETNX', DEFAULTS, args.kind, args.name)
  if fingerprint then call('HSET', DEFAULT_RANKS, args.kind, -now) end
end
return 'done'
