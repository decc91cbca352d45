-- A connection to a queue's server, which opens itself again when it has to. It follows a Sentinel's
-- primary, and a Cluster's slot.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Sentinels, route, scripts = import "sentinels", import "route", import "scripts"

local PATIENCE = 5 -- seconds, for connecting and for each reply
local PATIENCE_AMONG_SEVERAL = 1 -- a node that hangs must not keep us from the next for long

---@class tidepool.redis.Server
---@field address tidepool.redis.Address
---@field node? tidepool.redis.Node where it is connected, or has been sent
---@field socket? tidepool.redis.Socket
---@field is_cluster? boolean
---@field is_redirected? boolean to `node`, which has yet to be tried
---@field patience number
---@field restarts integer how often the server has lost the scripts, as at a restart or a failover
---@field hashes table<string, string> of the scripts
---@field sequel_reply any
---@field awaits_reply? boolean
---@field was_repeated? boolean the latest command may have run twice
local Server = {}
Server.__index = Server

---@param address tidepool.redis.Address
---@return tidepool.redis.Server
function Server.new(address)
  return setmetatable({ address = address, patience = PATIENCE, restarts = 0, hashes = {} }, Server)
end

function Server:close()
  if self.socket then self.socket:close() end
  self.socket, self.awaits_reply = nil, false
end

Server.__close = Server.close

---A primary that hangs, or has been replaced, sends no error. Only the Sentinels can tell.
---@return boolean has_moved
function Server:leave_if_moved()
  local address, node = self.address, self.node
  if not (address.service and node and self.socket) then return false end
  Sentinels.of(address):listen()
  local has_moved = address.primary.host ~= node.host or address.primary.port ~= node.port
  if has_moved then self:close() end
  return has_moved
end

---@param node tidepool.redis.Node
---@return string? problem
function Server:connect(node)
  local address = self.address
  local patience = (address.service or #address.nodes > 1) and PATIENCE_AMONG_SEVERAL
    or self.patience
  local socket, hello = route.connect(address, node, patience)
  if socket and hello.role == "replica" and hello.mode ~= "cluster" then
    socket:close()
    socket, hello = nil, "it is a replica"
  end
  self.socket, self.node = socket, socket and node
  if not socket and address.service then
    return ("its primary, %s: %s"):format(route.name_of(node), hello)
  end
  if not socket then return #address.nodes > 1 and route.name_of(node) .. ": " .. hello or hello end
  self.is_cluster = hello.mode == "cluster"
  if self.is_cluster then route.learn_cluster(address, socket, node, patience) end
end

---@return tidepool.redis.Socket?, string?
function Server:open()
  self:leave_if_moved()
  -- An error may have left a call unfinished, whose reply would be taken for the next one's.
  if self.socket and not self.awaits_reply then return self.socket end
  self:close()
  local address = self.address
  if address.service then
    local sentinels = Sentinels.of(address)
    if address.primary then sentinels:listen() end
    local known = address.primary
    local problem = known and self:connect(known)
    if self.socket then return self.socket end
    local silence = sentinels:ask()
    local is_other = address.primary
      and route.name_of(address.primary) ~= (known and route.name_of(known))
    problem = is_other and self:connect(address.primary) or problem or silence
    return self.socket, problem
  end
  local tried, is_redirected = self.node, self.is_redirected
  local problem = tried and self:connect(tried)
  self.is_redirected = false
  if is_redirected then return self.socket, problem end -- the others would send us there again
  for _ = 1, #address.nodes do
    if self.socket then break end
    problem = address.nodes[1] ~= tried and self:connect(address.nodes[1]) or problem
    if not self.socket then table.insert(address.nodes, table.remove(address.nodes, 1)) end
  end
  return self.socket, problem
end

---Acts on an error that says where or when to try again.
---@param message string
---@return boolean is_worth_repeating
function Server:follow(message)
  local host, port = message:match "^MOVED %d+ (.*):(%d+)"
  if host then
    self:close()
    self.node = route.node(host ~= "" and host or self.node.host, port)
    self.is_redirected = true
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
---@param sequel? (string|number)[] a command that is sent along, and whose reply is left in `sequel_reply`
---@return any reply nil if there is none, or it is an error
---@return string? reason
function Server:try(words, sequel)
  local deadline, is_in_vain =
    nil, self.address.service and function() return self:leave_if_moved() end
  self.was_repeated = false
  while true do
    local was_open = self.socket ~= nil
    local socket, reason = self:open()
    if not socket then return nil, reason end
    self.awaits_reply = true
    local kind, reply = route.exchange(socket, words, self.patience, is_in_vain, sequel)
    if kind and sequel then
      local its_kind, its_reply = route.receive(socket, self.patience, is_in_vain)
      self.sequel_reply = its_reply
      if not its_kind then
        kind, reply = nil, its_reply
      end
    end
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

---Redis 7.0 gives only the line at which a script met a command that its user may not run.
---@param reason string
---@param script string
---@return string
local function name_forbidden_command(reason, script)
  local number = tonumber(reason:match "can't run this command.*user_script:(%d+)")
  local line, commands = number and script:gsub("[^\n]*\n", "", number - 1):match "[^\n]*", {}
  for command in (line or ""):gmatch "call%('(%u+)'" do
    commands[#commands + 1] = command
  end
  return #commands > 0
      and "NOPERM its ACL does not let this user run " .. table.concat(commands, " or ")
    or reason
end

---@param name string of one in scripts.lua
---@param keys string[]
---@param arguments (string|number)[]
---@param sequel? (string|number)[]
---@return any, string?
function Server:try_script(name, keys, arguments, sequel)
  local words = { "EVALSHA", self.hashes[name] or "", #keys }
  table.move(keys, 1, #keys, 4, words)
  table.move(arguments, 1, #arguments, 4 + #keys, words)
  if not self.hashes[name] then
    local hash, reason = self:try { "SCRIPT", "LOAD", scripts[name] }
    if not hash then return nil, reason end
    self.hashes[name], words[2] = hash, hash
  end
  local reply, reason = self:try(words, sequel)
  if reply == nil and (reason or ""):find "^NOSCRIPT" then
    self.restarts, words[1], words[2] = self.restarts + 1, "EVAL", scripts[name]
    reply, reason = self:try(words, sequel)
  end
  return reply, reply == nil and name_forbidden_command(reason or "", scripts[name]) or nil
end

---@param reason? string
---@return string
function Server:explain(reason)
  if (reason or ""):find "^OOM" then
    reason = "it has reached its maxmemory. queue:purge frees the results that it keeps"
  elseif (reason or ""):find "^ASK" or (reason or ""):find "^TRYAGAIN" then
    reason = "the queue's slot is being moved, which pauses the queue until the move has finished"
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
