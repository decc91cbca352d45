-- A connection to a server that opens itself again when it has to.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local scripts = import "scripts"

local PATIENCE = 5 -- seconds, for connecting and for each reply

---@class tidepool.redis.Server
---@field address tidepool.redis.Address
---@field socket? tidepool.redis.Socket
---@field connections integer how many it has opened
---@field hashes table<string, string> of the scripts
---@field awaits_reply? boolean
local Server = {}
Server.__index = Server

---@param address tidepool.redis.Address
---@return tidepool.redis.Server
function Server.new(address)
  return setmetatable({ address = address, connections = 0, hashes = {} }, Server)
end

function Server:close()
  if self.socket then self.socket:close() end
  self.socket, self.awaits_reply = nil, false
end

Server.__close = Server.close

---@param reason? string
---@return nil, string?
function Server:drop(reason)
  self:close()
  return nil, reason
end

---@param socket tidepool.redis.Socket
---@param words (string|number)[]
---@return string? kind "reply" or "error"
---@return any reply or why there is none
local function exchange(socket, words)
  local sent, reason = socket:send(words)
  local deadline = core.now() + PATIENCE
  while sent and core.now() < deadline do
    local kind, reply = socket:receive(math.min(deadline - core.now(), 0.25))
    if kind ~= "nothing" then return kind, reply end
  end
  return nil, reason or ("no answer within %d s"):format(PATIENCE)
end

---@return tidepool.redis.Socket?, string?
function Server:open()
  -- An error may have left a call unfinished, whose reply would be taken for the next one's.
  if self.socket and not self.awaits_reply then return self.socket end
  self:close()
  local address = self.address
  local socket, reason = native.connect(address.host, address.port, address.tls, PATIENCE)
  if not socket then return nil, reason end
  local greetings = { { "PING" } }
  if address.database ~= 0 then greetings[1] = { "SELECT", address.database } end
  if address.password then
    table.insert(greetings, 1, { "AUTH", address.user or "default", address.password })
  end
  for _, words in ipairs(greetings) do
    local kind, reply = exchange(socket, words)
    if kind ~= "reply" then
      socket:close()
      -- A server that does not know a command repeats its arguments.
      return nil, words[1] == "AUTH" and kind and "the user or the password was refused" or reply
    end
  end
  self.socket, self.connections = socket, self.connections + 1
  return socket
end

---Every command here may be repeated, so one that meets a stale connection is sent again.
---@param words (string|number)[]
---@return any reply nil if there is none, or it is an error
---@return string? reason
function Server:try(words)
  local was_open = self.socket ~= nil
  local socket, reason = self:open()
  if not socket then return nil, reason end
  self.awaits_reply = true
  local kind, reply = exchange(socket, words)
  self.awaits_reply = false
  if kind == "reply" then return reply end
  if kind then return nil, reply end
  self:close()
  if was_open and not reply:find "^no answer" then return self:try(words) end
  return nil, reply
end

---@param name string of one in scripts.lua
---@param keys string[]
---@param arguments (string|number)[]
---@return any, string?
function Server:try_script(name, keys, arguments)
  local words = { "EVALSHA", self.hashes[name] or "", #keys }
  table.move(keys, 1, #keys, 4, words)
  table.move(arguments, 1, #arguments, 4 + #keys, words)
  if self.hashes[name] then
    local reply, reason = self:try(words)
    if reply ~= nil or not (reason or ""):find "^NOSCRIPT" then return reply, reason end
  end
  local hash, reason = self:try { "SCRIPT", "LOAD", scripts[name] }
  self.hashes[name], words[2] = hash, hash
  if not hash then return nil, reason end
  return self:try(words)
end

---@param reason? string
---@return string
function Server:explain(reason)
  if (reason or ""):find "^OOM" then reason = "it has reached its maxmemory" end
  return ("the server at %s is unavailable: %s"):format(
    self.address.shown,
    core.label(reason or "")
  )
end

---@generic T
---@param reply T?
---@param reason? string
---@return T
function Server:check(reply, reason)
  if reply == nil then error(core.make_error("unavailable", self:explain(reason))) end
  return reply
end

return Server
