-- Stock Celery's messages. They skip admission, and land in the default tenant's lines whoever sent them.
-- Adopting one gives it a record and moves it to a blob, and from then on it is like any other request.

#include tidy

local TOKENS_PER_ITEM, BYTES_PER_ITEM, MAX_SORTED = 64, 512, 256

local function decode_envelope(message)
  if not string.find(message, '^%s*{') then return nil end
  local ok, envelope = pcall(cjson.decode, message)
  if not ok then
    -- cjson refuses half a surrogate pair, which a stock `kwargsrepr` can hold. Swap each for a character that no
    -- id may have either, once escaped backslashes are out of the way.
    local mended = message:gsub([[\\]], [[\u005c]]):gsub('\\u[dD][89a-fA-F]', '\\u01')
    ok, envelope = pcall(cjson.decode, mended)
  end
  return ok and type(envelope) == 'table' and type(envelope.headers) == 'table' and envelope or nil
end

-- A message's id, its tenant and a guess at its items. Nil if it is no Celery message.
local function read_stock(message)
  local envelope = decode_envelope(message)
  if not envelope then return nil end
  local id, tenant = envelope.headers.id, envelope.headers[$TENANT_HEADER]
  if type(id) ~= 'string' or #id > 256 or not string.find(id, '^[ -~]+$') then return nil end
  local is_a_name = type(tenant) == 'string' and #tenant <= 48 and string.find(tenant, '^%w[%w_.-]*$')
  local items = math.max(1, math.floor(#tostring(envelope.body) / BYTES_PER_ITEM))
  return { id = id, tenant = is_a_name and tenant or $DEFAULT_TENANT, items = items }
end

local function was_revoked(id)
  local readable, result = pcall(cjson.decode, call('GET', $RESULT .. id) or '{}')
  return load(id) or (readable and type(result) == 'table' and result.status == 'REVOKED')
end

-- Make a message a request of its own tenant's line, and return the stub to stand for it there.
-- Nil for a repeat under a known id, such as a callback that was sent twice.
local function adopt(line, stock, message, ttl)
  local known = load(stock.id)
  if known and known.line then return nil end
  local is_revoked = was_revoked(stock.id)
  local record = {
    id = stock.id, life = 'stock', digest = '', items = stock.items, tokens = stock.items * TOKENS_PER_ITEM,
    size = #message, blobs = 1, arrived = now, ttl = ttl,
  }
  call('SET', blob_key(stock.id, 1), message)
  enter(line, record)
  if is_revoked then cancel(record) end
  return stub_of(record)
end

local function divert(from, stock, message, ttl)
  local line = line_of(from.queue, from.lane, stock.tenant)
  local stub = adopt(line, stock, message, ttl)
  if stub then push_back(line, stub) end
end

-- Divert the next of a default line's messages that name a tenant, so that they do not wait behind the others.
-- Returns true once all have been looked at.
local function sort_stock(line, ttl)
  if stock_in(line) == 0 then
    line.account.sorted = call('LLEN', line.list)
    return true
  end
  return sweep(line, 'sorted', MAX_SORTED, function(_, message)
    local stock = string.find(message, $TENANT_HEADER, 1, true) and not identify(message) and read_stock(message)
    if not stock or stock.tenant == $DEFAULT_TENANT then return false end
    divert(line, stock, message, ttl)
    return true
  end)
end
