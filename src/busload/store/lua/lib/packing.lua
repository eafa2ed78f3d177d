-- A record as one string, in the two forms that store/records.py describes.

local function has_rare_fields(r)
  return r.blobs or r.fingerprint or r.replid or r.deaths or r.error or r.completion or r.seam or r.shown or not r.line
end

local function pack_record(r)
  if has_rare_fields(r) then return cjson.encode(r) end
  return struct.pack($PACKED_RECORD, 0,
    r.items, r.size, r.arrived, r.ttl,
    r.bytes or -1, r.tokens or -1, r.deadline or -1, r.serial or -1, r.prompt or -1,
    r.ended or -1, r.expires or -1, r.kept or -1, r.period or -1,
    r.id, r.state, r.line, r.life, r.digest,
    r.watchers or '', r.owner or '', r.work or '')
end

local function number_if_set(value) if value ~= -1 then return value end end
local function text_if_set(value) if value ~= '' then return value end end

local function unpack_record(packed)
  if string.byte(packed) ~= 0 then return cjson.decode(packed) end
  local _, items, size, arrived, ttl, bytes, tokens, deadline, serial, prompt, ended, expires, kept, period,
    id, state, line, life, digest, watchers, owner, work = struct.unpack($PACKED_RECORD, packed)
  return {
    items = items, size = size, arrived = arrived, ttl = ttl,
    bytes = number_if_set(bytes), tokens = number_if_set(tokens), deadline = number_if_set(deadline),
    serial = number_if_set(serial), prompt = number_if_set(prompt), ended = number_if_set(ended),
    expires = number_if_set(expires), kept = number_if_set(kept), period = number_if_set(period),
    id = id, state = state, line = line, life = life, digest = digest,
    watchers = text_if_set(watchers), owner = text_if_set(owner), work = text_if_set(work),
  }
end
