-- Finds the server that holds a queue now, and logs in to it.
---@type tidepool.Core, tidepool.redis.Native
local core, native = ...

local SENTINEL_PATIENCE = 1 -- seconds

local route = {}

---@param socket tidepool.redis.Socket
---@param words (string|number)[]
---@param patience number
---@param is_in_vain? fun(): boolean asked a few times a second
---@return string? kind "reply" or "error"
---@return any reply or why there is none
function route.exchange(socket, words, patience, is_in_vain)
  local sent, reason = socket:send(words)
  local deadline = core.now() + patience
  while sent and core.now() < deadline do
    local kind, reply = socket:receive(math.min(deadline - core.now(), 0.25))
    if kind ~= "nothing" then return kind, reply end
    if is_in_vain and is_in_vain() then return nil, "another server has taken over" end
  end
  return nil, reason or ("no answer within %g s"):format(patience)
end

---@param socket tidepool.redis.Socket
---@param address tidepool.redis.Address
---@param patience number
---@return string? problem
local function log_in(socket, address, patience)
  local kind, reply =
    route.exchange(socket, { "AUTH", address.user or "default", address.password }, patience)
  if kind == "reply" then return nil end
  -- A server that does not know the command repeats its arguments, so few errors can be shown.
  local may_be_shown = not kind or reply:find "^ERR max number of clients" or reply:find "^DENIED"
  return may_be_shown and reply or "the user or the password was refused"
end

---@param address tidepool.redis.Address
---@param node tidepool.redis.Node
---@return tidepool.redis.Node?, string?
local function ask_sentinel(address, node)
  local socket, reason = native.connect(node.host, node.port, address.tls, SENTINEL_PATIENCE)
  if not socket then return nil, reason end
  local question = { "SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.service }
  local kind, reply = route.exchange(socket, question, SENTINEL_PATIENCE)
  if kind == "error" and reply:find "^NOAUTH" and address.password then
    kind, reply = "error", log_in(socket, address, SENTINEL_PATIENCE)
    if not reply then
      kind, reply = route.exchange(socket, question, SENTINEL_PATIENCE)
    end
  end
  socket:close()
  if kind ~= "reply" then return nil, reply end
  if not reply then return nil, ("no Sentinel knows '%s'"):format(address.service) end
  return { host = reply[1], port = math.tointeger(tonumber(reply[2])) }
end

---The Sentinel that answers is asked first the next time.
---@param address tidepool.redis.Address
---@return tidepool.redis.Node?, string?
function route.primary_of(address)
  local sentinels, reason = assert(address.sentinels), nil
  for place, node in ipairs(sentinels) do
    local primary
    primary, reason = ask_sentinel(address, node)
    if primary then
      table.insert(sentinels, 1, table.remove(sentinels, place))
      return primary
    end
  end
  return nil, reason
end

---@param address tidepool.redis.Address
---@param node tidepool.redis.Node
---@param patience number
---@return tidepool.redis.Socket?, string?
function route.connect(address, node, patience)
  local socket, problem = native.connect(node.host, node.port, address.tls, patience)
  if not socket then return nil, problem end
  problem = address.password and log_in(socket, address, patience)
  if not problem then
    local greeting = address.database ~= 0 and { "SELECT", address.database } or { "PING" }
    local kind, reply = route.exchange(socket, greeting, patience)
    if kind == "reply" then return socket end
    problem = reply
  end
  socket:close()
  local may_want_one = address.tls and not address.tls.cert and not problem:find "^%u+ "
  return nil,
    may_want_one and problem .. "; if it wants a client's certificate, give `cert` and `key`"
      or problem
end

return route
