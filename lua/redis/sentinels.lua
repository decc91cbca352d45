-- What the Sentinels say of a primary and its replicas. One connection asks and then subscribes. It is
-- read without waiting, so that Sentinels which hang do not hold up a queue that works.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local route = import "route"

local PATIENCE, QUIET = 1, 2 -- seconds
local LEAST_CONNECT_TIME = 0.02
local EVENTS = { "SUBSCRIBE", "+switch-master", "+promoted-slave", "+slave", "-sdown" }

---Its answers go into the address's `primary` and `standbys`.
---@class tidepool.redis.Sentinels
---@field address tidepool.redis.Address
---@field socket? tidepool.redis.Socket
---@field awaited (fun(kind: string, reply: any): string?)[] for each reply to come; gives a problem
---@field heard_at number
---@field has_pinged? boolean
---@field connect_time number the last that it took
local Sentinels = {}
Sentinels.__index = Sentinels

---@type table<tidepool.redis.Address, tidepool.redis.Sentinels>
local of_address = setmetatable({}, { __mode = "k" })

---@param address tidepool.redis.Address
---@return tidepool.redis.Sentinels
function Sentinels.of(address)
  of_address[address] = of_address[address]
    or setmetatable(
      { address = address, awaited = {}, heard_at = -math.huge, connect_time = 0 },
      Sentinels
    )
  return of_address[address]
end

---@param is_at_fault? boolean then the next Sentinel is asked first
function Sentinels:close(is_at_fault)
  local nodes = self.address.nodes
  if self.socket then self.socket:close() end
  if is_at_fault then table.insert(nodes, table.remove(nodes, 1)) end
  self.socket, self.awaited, self.has_pinged = nil, {}, false
end

---@param replicas string[][] each a list of fields and their values
---@param knows_who_is_down boolean
---@return tidepool.redis.Node[]
local function standbys_among(replicas, knows_who_is_down)
  local standbys = {}
  for _, list in ipairs(replicas) do
    local fields = {}
    for at = 1, #list, 2 do
      fields[list[at]] = list[at + 1]
    end
    local is_down = knows_who_is_down and fields.flags:find "s_down"
    if not is_down and fields["slave-priority"] ~= "0" then
      standbys[#standbys + 1] = route.node(fields.ip, fields.port)
      standbys[#standbys].is_disconnected = knows_who_is_down
        and fields.flags:find "disconnected" ~= nil
    end
  end
  return standbys
end

---@param patience number for connecting
---@return string? problem
function Sentinels:attach(patience)
  local address, began = self.address, core.now()
  local socket, reason = route.open(address, address.nodes[1], patience)
  self.socket, self.heard_at = socket, core.now()
  if not socket then return reason end
  self.connect_time = core.now() - began
  local function ask(words, take)
    socket:send(words)
    self.awaited[#self.awaited + 1] = take
  end
  local login, has_quorum = address.sentinel_login, false
  if login then
    local refusal = "the Sentinels' user or password was refused"
    ask(
      { "AUTH", login.user or "default", login.password },
      function(kind) return kind ~= "reply" and refusal or nil end
    )
  end
  ask({ "SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.service }, function(kind, reply)
    if kind ~= "reply" then return reply end
    if not reply then return ("no Sentinel knows '%s'"):format(core.label(address.service)) end
    address.primary = route.node(reply[1], reply[2])
  end)
  -- One that is cut off from the others takes every replica for dead.
  ask(
    { "SENTINEL", "CKQUORUM", address.service },
    function(kind, reply) has_quorum = kind == "reply" or not reply:find "^NOQUORUM" end
  )
  ask(
    { "SENTINEL", "REPLICAS", address.service },
    function(kind, reply)
      address.standbys = standbys_among(kind == "reply" and reply or {}, has_quorum)
    end
  )
  socket:send(EVENTS)
end

---@param event string
---@param text string
function Sentinels:note(event, text)
  local address = self.address
  local host, port, service = text:match "^slave %S+ (%S+) (%d+) @ (%S+)"
  if event == "+switch-master" then
    service, host, port = text:match "^(%S+) %S+ %d+ (%S+) (%d+)"
  end
  if service ~= address.service then return end
  if event == "+switch-master" or event == "+promoted-slave" then
    address.primary = route.node(host, port)
  else
    table.insert(address.standbys, route.node(host, port))
  end
end

---Takes what has come, and waits up to `seconds` for the answers to its questions.
---@param seconds number
---@return string? problem
function Sentinels:read(seconds)
  local deadline = core.now() + seconds
  while true do
    local left = #self.awaited > 0 and deadline - core.now() or 0
    local kind, reply = assert(self.socket):receive(left)
    if not kind then return reply end
    if kind == "nothing" and left <= 0 then return nil end
    if kind ~= "nothing" then
      self.heard_at, self.has_pinged = core.now(), false
      local take = table.remove(self.awaited, 1)
      local problem = take and take(kind, reply)
      if problem then return problem end
      if not take and type(reply) == "table" and reply[1] == "message" then
        self:note(reply[2], reply[3])
      end
    end
  end
end

---Waits for a fresh answer from any of them.
---@return string? problem
function Sentinels:ask()
  local address, problem = self.address, nil
  self:close()
  for _ = 1, #address.nodes do
    problem = self:attach(PATIENCE) or self:read(PATIENCE)
    if problem and problem:find "^NOAUTH" and address.password and not address.sentinel_login then
      address.sentinel_login = { user = address.user, password = address.password }
      return self:ask()
    end
    problem = problem or #self.awaited > 0 and ("no answer within %g s"):format(PATIENCE) or nil
    if not problem then return nil end
    self:close(true)
  end
  if problem and problem:find "^NOAUTH" then
    return "its Sentinels want `sentinel_password` in the URL's query"
  end
  return "asking its Sentinels: " .. problem
end

function Sentinels:listen()
  if self.socket and self:read(0) then self:close(true) end
  if core.now() - self.heard_at < QUIET then return end
  if self.socket and not self.has_pinged then
    self.heard_at, self.has_pinged = core.now(), true
    self.socket:send { "PING" }
    return
  end
  self:close(self.socket ~= nil)
  if self:attach(LEAST_CONNECT_TIME + 3 * self.connect_time) then self:close(true) end
end

return Sentinels
