-- A connection to a queue's server, which opens itself again when it has to. It follows a Sentinel's
-- primary, and a Cluster's slot.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local route, scripts = import "route", import "scripts"

local PATIENCE = 5 -- seconds, for connecting and for each reply
local ASK_SENTINELS_EVERY = 0.5

---@class tidepool.redis.Server
---@field address tidepool.redis.Address
---@field node? tidepool.redis.Node where it is connected, or has been sent
---@field socket? tidepool.redis.Socket
---@field patience number
---@field restarts integer how often the server has lost the scripts, as at a restart or a failover
---@field asked_at number
---@field hashes table<string, string> of the scripts
---@field awaits_reply? boolean
---@field was_repeated? boolean the latest command may have run twice
local Server = {}
Server.__index = Server

---@param address tidepool.redis.Address
---@return tidepool.redis.Server
function Server.new(address)
  local self = { address = address, patience = PATIENCE, restarts = 0, asked_at = 0, hashes = {} }
  return setmetatable(self, Server)
end

function Server:close()
  if self.socket then self.socket:close() end
  self.socket, self.awaits_reply = nil, false
end

Server.__close = Server.close

---A primary that hangs sends no error, so only the Sentinels can tell that it has been replaced.
---@return boolean
function Server:has_moved()
  local node = self.node
  if not (self.address.sentinels and node) or core.now() - self.asked_at < ASK_SENTINELS_EVERY then
    return false
  end
  local primary = route.primary_of(self.address)
  self.asked_at = core.now()
  return primary ~= nil and (primary.host ~= node.host or primary.port ~= node.port)
end

---@return tidepool.redis.Socket?, string?
function Server:open()
  -- An error may have left a call unfinished, whose reply would be taken for the next one's.
  if self.socket and not self.awaits_reply then return self.socket end
  self:close()
  local address = self.address
  local reason
  if address.sentinels then
    self.node, reason = route.primary_of(address)
    self.asked_at = core.now()
    if not self.node then return nil, reason end
  end
  -- A primary that hangs must not keep us from the next one for long.
  local patience = address.sentinels and math.min(self.patience, 1) or self.patience
  self.socket, reason = route.connect(address, self.node or address, patience)
  if not self.socket then self.node = nil end
  return self.socket, reason
end

---Acts on an error that says where or when to try again.
---@param message string
---@return boolean is_worth_repeating
function Server:follow(message)
  local host, port = message:match "^MOVED %d+ (.*):(%d+)"
  if host then
    self:close()
    local present = self.node or self.address
    self.node =
      { host = host ~= "" and host or present.host, port = math.tointeger(tonumber(port)) }
    return true
  end
  -- A script names keys that do not exist, so it can run on neither node until its slot has moved.
  local word = message:match "^%u+"
  if word == "READONLY" or word == "UNBLOCKED" or word == "MASTERDOWN" then self:close() end
  local is_passing = word == "ASK" or word == "TRYAGAIN" or word == "CLUSTERDOWN" or not self.socket
  if is_passing then native.await(0.05) end
  return is_passing
end

---Every command here may be repeated, so one that meets a stale connection is sent again.
---@param words (string|number)[]
---@return any reply nil if there is none, or it is an error
---@return string? reason
function Server:try(words)
  local deadline, is_in_vain =
    nil, self.address.sentinels and function() return self:has_moved() end
  self.was_repeated = false
  while true do
    local was_open = self.socket ~= nil
    local socket, reason = self:open()
    if not socket then return nil, reason end
    self.awaits_reply = true
    local kind, reply = route.exchange(socket, words, self.patience, is_in_vain)
    self.awaits_reply = false
    if kind == "reply" then return reply end
    deadline = deadline or core.now() + self.patience
    if not kind then
      self:close()
      self.was_repeated = true
    end
    local tries_again = kind and self:follow(reply)
      or not kind and was_open and not reply:find "^no answer"
    if not tries_again or core.now() > deadline then return nil, reply end
  end
end

---@param name string of one in scripts.lua
---@param keys string[]
---@param arguments (string|number)[]
---@return any, string?
function Server:try_script(name, keys, arguments)
  local words = { "EVALSHA", self.hashes[name] or "", #keys }
  table.move(keys, 1, #keys, 4, words)
  table.move(arguments, 1, #arguments, 4 + #keys, words)
  if not self.hashes[name] then
    local hash, reason = self:try { "SCRIPT", "LOAD", scripts[name] }
    if not hash then return nil, reason end
    self.hashes[name], words[2] = hash, hash
  end
  local reply, reason = self:try(words)
  if reply ~= nil or not (reason or ""):find "^NOSCRIPT" then return reply, reason end
  self.restarts, words[1], words[2] = self.restarts + 1, "EVAL", scripts[name]
  return self:try(words)
end

---@param reason? string
---@return string
function Server:explain(reason)
  if (reason or ""):find "^OOM" then
    reason = "it has reached its maxmemory. queue:purge frees the results that it keeps"
  end
  return ("the server at %s is unavailable: %s"):format(
    self.address.shown,
    (reason or ""):sub(1, 300):gsub("%c", " ")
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
