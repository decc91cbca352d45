-- A job is acknowledged only once it is on disk, and on a replica wherever one could take over.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Sentinels, route = import "sentinels", import "route"

local SURVEY_EVERY, PATIENCE, STEP = 1, 3, 0.2 -- seconds
local OPT_OUT = ", or add durable=no to the URL's query"
local PASSES = ". After a failover, that passes: submit again"

---@param setting string
---@return string
local function advise(setting)
  return ("`config set %s` on it, and put that in its settings file"):format(setting) .. OPT_OUT
end

---@class tidepool.redis.Durability
---@field server tidepool.redis.Server
---@field key string any of the queue's, which leads to its node
---@field surveyed_on? tidepool.redis.Socket
---@field surveyed_at number
---@field replicas integer that are to confirm each write
---@field replaced_history string the replication id of the primary before this one
---@field troubled_since? number
---@field troubled_at? number
local Durability = {}
Durability.__index = Durability

---@param server tidepool.redis.Server
---@param key string
---@return tidepool.redis.Durability
function Durability.new(server, key)
  return setmetatable(
    { server = server, key = key, surveyed_at = 0, replicas = 0, replaced_history = "" },
    Durability
  )
end

---Asks the standbys themselves. A primary that has been replaced stays one for seconds, so a standby may
---be this server's successor, or the server that this one has replaced.
---@return string? problem
---@return tidepool.redis.Node? standby one that could take over
function Durability:look_at_standbys()
  local address, standby = self.server.address, nil
  for _, node in ipairs(address.standbys) do
    local socket, hello = route.connect(address, node, STEP)
    local is_primary = socket and hello.role == "master"
    local info = is_primary
      and select(2, route.exchange(assert(socket), { "INFO", "replication" }, STEP))
    if socket then socket:close() end
    if is_primary and info:match "master_replid:(%x+)" ~= self.replaced_history then
      return ("its replica %s has taken over"):format(route.name_of(node)) .. PASSES
    end
    if not is_primary and (socket or not node.is_disconnected) then standby = node end
  end
  return nil, standby
end

---@param info string
---@return string? problem
function Durability:count_replicas(info)
  local server, address, attached = self.server, self.server.address, 0
  self.replicas, self.replaced_history = 0, info:match "master_replid2:(%x+)" or ""
  for lag in info:gmatch "state=online,[^\n]-lag=(%d+)" do
    attached, self.replicas = attached + 1, self.replicas + (tonumber(lag) <= 2 and 1 or 0)
  end
  if server.is_cluster then
    route.learn_cluster(address, assert(server.socket), assert(server.node), server.patience)
  elseif not address.service then
    self.replicas = math.max(self.replicas, math.min(attached, 1)) -- nobody tells whether it is down
  elseif self.replicas < #address.standbys then
    Sentinels.of(address):ask()
  end
  if self.replicas >= #address.standbys then return nil end
  local problem, standby = self:look_at_standbys()
  if problem or self.replicas > 0 or not standby then return problem end
  return ("its replica %s could take over, and is not following it"):format(route.name_of(standby))
    .. PASSES
end

---A server that will not say how it is set is taken as it is.
---@return string? problem
---@return boolean? is_lasting
function Durability:survey()
  local server = self.server
  local is_there, reason = server:try { "EXISTS", self.key }
  if not is_there then return reason, not server.address.service end
  local info = server:try { "INFO", "replication", "persistence", "memory" }
  if not server.socket then return "the connection was lost" end
  if not info then
    self.replicas = math.min(#server.address.standbys, 1)
    return nil
  end
  if info:find "role:slave" then
    server:close()
    return "it has become a replica"
  end
  if
    not info:find "\nmaxmemory:0"
    and not info:find "maxmemory_policy:noeviction"
    and info:find "maxmemory_policy"
  then
    return "it may evict jobs. Run " .. advise "maxmemory-policy noeviction", true
  end
  local problem = self:count_replicas(info)
  if problem or self.replicas > 0 or not info:find "aof_enabled:0" then return problem end
  return "it has no replica and appendonly is off, so a crash would lose jobs. "
    .. (server.address.service and "After a failover, that passes. Otherwise run " or "Run ")
    .. advise "appendonly yes",
    true
end

---@param count integer|string the reply to WAIT, or its error
---@return string? problem
function Durability:check_confirmations(count)
  if type(count) ~= "number" then return tostring(count) end
  if count >= self.replicas then return nil end
  self.surveyed_at = 0
  return count == 0 and "no replica has confirmed the job" or (self:look_at_standbys())
end

---Calls `write`, which is safe to repeat, until what it wrote is safe. After PATIENCE, later calls fail
---at once for as long as the trouble lasts.
---@param write fun(sequel: table?): any, string?
---@return any reply
---@return string? reason
function Durability:store(write)
  local server, written_on, reply = self.server, nil, nil
  if not server.address.is_durable then return write() end
  while true do
    local problem, is_lasting
    server:leave_if_moved()
    if
      not server.socket
      or server.socket ~= self.surveyed_on
      or core.now() - self.surveyed_at > SURVEY_EVERY
    then
      problem, is_lasting = self:survey()
      self.surveyed_on, self.surveyed_at = not problem and server.socket or nil, core.now()
    end
    local wait = self.replicas > 0 and { "WAIT", self.replicas, math.floor(STEP * 1000) } or nil
    local confirmations, reason
    if not problem and written_on ~= server.socket then
      reply, reason = write(wait)
      if reply == nil then return nil, reason end
      written_on, confirmations = server.socket, server.sequel_reply
    elseif not problem and wait then
      confirmations, reason = server:try(wait)
    end
    if not problem and written_on == self.surveyed_on and written_on == server.socket then
      problem = wait and self:check_confirmations(confirmations or reason)
      if not problem then
        self.troubled_at = nil
        return reply
      end
    end
    local now = core.now()
    if not self.troubled_at or now - self.troubled_at > 2 * PATIENCE then
      self.troubled_since = now
    end
    self.troubled_at = not is_lasting and now or nil
    if is_lasting or now - self.troubled_since > PATIENCE then
      return nil, problem or "the connection was lost"
    end
    if problem then native.await(STEP / 4) end
  end
end

return Durability
