-- Put back the choices that a gateway remembers.
-- In:  [{defaults: {kind: {name, rank}}, models: {queue: {choice, entry, aliases}}, epoch}]
--      `epoch` is a new one, for a Redis that has none.
-- Out: for each, Redis's epoch.

local epochs = {}
for i, remembered in ipairs(args) do
  for kind, default in pairs(remembered.defaults) do restore_default(kind, default) end
  for queue, model in pairs(remembered.models) do restore(queue, model, COME_BACK_MS) end
  call('SETNX', EPOCH, remembered.epoch)
  epochs[i] = call('GET', EPOCH)
end
return epochs
