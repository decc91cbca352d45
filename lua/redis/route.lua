-- Connects to one of an address's nodes, and logs in to it.
---@type tidepool.Core, tidepool.redis.Native
local core, native = ...

local route = {}

---@param host string
---@param port string|integer
---@return tidepool.redis.Node
function route.node(host, port) return { host = host, port = math.tointeger(tonumber(port)) } end

---@param node tidepool.redis.Node
---@return string
function route.name_of(node)
  return node.port and ("%s:%d"):format(node.host, node.port) or node.host
end

---@param address tidepool.redis.Address
---@param node tidepool.redis.Node
---@param patience number
---@return tidepool.redis.Socket?, string?
function route.open(address, node, patience)
  return native.connect(node.host, node.port, address.tls, patience)
end

---@param socket tidepool.redis.Socket
---@param patience number
---@param is_in_vain? fun(): boolean asked a few times a second
---@return string? kind "reply" or "error"
---@return any reply or why there is none
function route.receive(socket, patience, is_in_vain)
  local deadline = core.now() + patience
  while core.now() < deadline do
    local kind, reply = socket:receive(math.min(deadline - core.now(), 0.25))
    if kind ~= "nothing" then return kind, reply end
    if is_in_vain and is_in_vain() then return nil, "another server has taken over" end
  end
  return nil, ("no answer within %g s"):format(patience)
end

---@param socket tidepool.redis.Socket
---@param words (string|number)[]
---@param patience number
---@param is_in_vain? fun(): boolean
---@param sequel? (string|number)[] a second command, whose reply is left to be received
---@return string?, any
function route.exchange(socket, words, patience, is_in_vain, sequel)
  local sent, reason = socket:send(words)
  if sent and sequel then
    sent, reason = socket:send(sequel)
  end
  if not sent then return nil, reason end
  return route.receive(socket, patience, is_in_vain)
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

---Any user may send HELLO, which says what ROLE and INFO would.
---@param socket tidepool.redis.Socket
---@param address tidepool.redis.Address
---@param patience number
---@return table<string, any>? hello its `mode`, `role` and `version`
---@return string? problem
local function greet(socket, address, patience)
  local problem = address.password and log_in(socket, address, patience)
  if problem then return nil, problem end
  local kind, reply = route.exchange(socket, { "HELLO", 2 }, patience)
  if kind ~= "reply" and not reply:find "^ERR unknown command" then return nil, reply end
  local hello = {}
  for at = 1, kind == "reply" and #reply or 0, 2 do
    hello[reply[at]] = reply[at + 1]
  end
  if hello.mode == "sentinel" then
    return nil, "it is a Sentinel, so its URL starts with redis+sentinel://"
  end
  if tonumber(tostring(hello.version):match "^%d+" or 7) < 7 then
    return nil, "tidepool needs Redis 7.0 or later, or Valkey"
  end
  if address.database == 0 then return hello end
  kind, reply = route.exchange(socket, { "SELECT", address.database }, patience)
  return kind == "reply" and hello or nil, reply
end

---@param address tidepool.redis.Address
---@param node tidepool.redis.Node
---@param patience number
---@return tidepool.redis.Socket?
---@return any hello or why there is no socket
function route.connect(address, node, patience)
  local socket, reason = route.open(address, node, patience)
  if not socket then return nil, reason end
  local hello, problem = greet(socket, address, patience)
  if hello then return socket, hello end
  socket:close()
  ---@cast problem string
  local may_want_one = address.tls and not address.tls.cert and not problem:find "^%u+ "
  return nil,
    may_want_one and problem .. "; if it wants a client's certificate, give `cert` and `key`"
      or problem
end

---Notes a Cluster's nodes, since a dead one sends no redirection, and which could take over from this.
---@param address tidepool.redis.Address
---@param socket tidepool.redis.Socket
---@param node tidepool.redis.Node
---@param patience number
---@return tidepool.redis.Node[] primaries
function route.learn_cluster(address, socket, node, patience)
  local kind, text = route.exchange(socket, { "CLUSTER", "NODES" }, patience)
  if kind ~= "reply" then return { node } end
  local own_id, known, primaries = text:match "(%x+) %S+ myself", {}, {}
  for _, earlier in ipairs(address.nodes) do
    known[route.name_of(earlier)] = true
  end
  address.standbys = {}
  for host, port, flags, its_primary in text:gmatch "%x+ (%S*):(%d+)@%S* (%S+) (%S+)" do
    local other, is_down =
      route.node(host ~= "" and host or node.host, port), (flags .. ","):find "fail,"
    if not known[route.name_of(other)] and other.port > 0 then
      table.insert(address.nodes, other)
    end
    if flags:find "master" and not is_down then table.insert(primaries, other) end
    if its_primary == own_id and not is_down and not flags:find "nofailover" then
      table.insert(address.standbys, other)
    end
  end
  return primaries
end

return route
