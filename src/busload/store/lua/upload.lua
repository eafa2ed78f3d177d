-- Store pieces of large values, ahead of the admission or the settle that gives each its place.
-- In:  [{name, at, size, ttl}], and a piece for each.
-- Out: for each, 1 if Redis now has the value up to the end of this piece, 0 if it has lost some, or nil
--      with REDIS_FULL set.
--
-- The key's name says how much has arrived, so a piece that a failover loses leaves no hole.

#include prelude

local function store(upload, piece)
  local before = $UPLOAD .. upload.name .. ':' .. text(upload.at)
  local after = $UPLOAD .. upload.name .. ':' .. text(upload.at + #piece)
  if upload.at == 0 then
    call('SETRANGE', before, text(upload.size - 1), '\0') -- a string that grows takes up to twice its size
  elseif call('EXISTS', before) == 0 then
    return call('EXISTS', after)
  end
  call('SETRANGE', before, text(upload.at), piece)
  call('RENAME', before, after)
  return call('PEXPIRE', after, text(upload.ttl))
end

local stored = {}
for i, upload in ipairs(args) do stored[i] = not $REDIS_FULL and store(upload, ARGV[i + 1]) end
return stored
