-- The task that ends a queue's futures. The server publishes each outcome to the clients that watch the
-- job. That is lost while a connection is down, so after each new one it asks about every open future.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Keys, Server, outcomes = import "keys", import "server", import "outcomes"

local QUIET, RETRY_AFTER, AUDIT_AFTER, PAGE = 5, 0.2, 30, 200

---What a queue shares with its listener.
---@class tidepool.redis.Watch
---@field address tidepool.redis.Address
---@field name string
---@field client string
---@field futures tidepool.Store by id, until they end
---@field sending tidepool.Store the ids that the server may not have yet
---@field control tidepool.Channel closed to stop at once; a value lets it stop once no future is open

---@param watch tidepool.redis.Watch
---@param id string
---@param state string
---@param bytes string|false
local function resolve(watch, id, state, bytes)
  local future = watch.futures:get(id)
  if future and outcomes.resolve(future, state, bytes) then watch.futures:set(id, nil) end
end

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@param ids string[]
---@return boolean answered
local function ask_about(watch, server, ids)
  for first = 1, #ids, PAGE do
    local page, were_sent = table.move(ids, first, math.min(#ids, first + PAGE - 1), 1, {}), {}
    for place, id in ipairs(page) do
      were_sent[place] = not watch.sending:get(id) and watch.futures:get(id)
    end
    local found = server:try_script("watch", Keys.new(watch.name):with(page), { watch.client })
    if not found then return false end
    for place, id in ipairs(page) do
      if found[place] then
        resolve(watch, id, found[place][1], found[place][2])
      elseif were_sent[place] and were_sent[place] == watch.futures:get(id) then
        local message = "the server no longer has job '%s': it has expired, or the server lost it"
        core.fail(were_sent[place], "unavailable", message:format(core.label(id)))
        watch.futures:set(id, nil)
      end
    end
  end
  return true
end

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@return boolean answered
local function audit(watch, server)
  local ids = {}
  for id in pairs(watch.futures:snapshot()) do
    ids[#ids + 1] = id
  end
  return ask_about(watch, server, ids)
end

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@param message string an id, a state and an outcome for each job; false for a large outcome
---@return boolean is_complete
local function read_notice(watch, server, message)
  local list, large = native.decode(message) or { n = 0 }, {}
  for at = 1, list.n - 2, 3 do
    if type(list[at]) == "string" and type(list[at + 2]) == "string" then
      resolve(watch, list[at], list[at + 1], list[at + 2])
    elseif type(list[at]) == "string" then
      large[#large + 1] = list[at]
    end
  end
  return ask_about(watch, server, large)
end

---@param watch tidepool.redis.Watch
---@return boolean
local function is_needed(watch)
  if #watch.control > 0 then return #watch.futures > 0 end
  return select(2, watch.control:receive(0)) ~= "closed"
end

---Returns when the connection fails, or the listener is not needed any more.
---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
local function listen_once(watch, server)
  local subscriber <close> = Server.new(watch.address)
  local is_subscribed = subscriber:try { "SUBSCRIBE", Keys.new(watch.name).prefix .. watch.client }
  local socket, is_sound = subscriber.socket, audit(watch, server) and is_subscribed
  local heard_at, audited_at, has_pinged = core.now(), core.now(), false
  while socket and is_sound and is_needed(watch) do
    local kind, reply = socket:receive(0)
    if kind == "nothing" and core.now() - heard_at < (has_pinged and 2 * QUIET or QUIET) then
      native.await(
        QUIET / 5,
        socket:descriptor(),
        #watch.control == 0 and watch.control:pollfd() or nil
      )
    elseif kind == "nothing" then
      is_sound, has_pinged = not has_pinged and socket:send { "PING" }, true
    else
      heard_at, has_pinged = core.now(), false
      is_sound = kind == "reply" and (reply[1] ~= "message" or read_notice(watch, server, reply[3]))
    end
    -- A job can also vanish, and nobody is told of that.
    if is_sound and core.now() - audited_at > AUDIT_AFTER + #watch.futures / 1000 then
      is_sound, audited_at = audit(watch, server), core.now()
    end
  end
end

---@param watch tidepool.redis.Watch
return function(watch)
  local server <close> = Server.new(watch.address)
  while is_needed(watch) do
    listen_once(watch, server)
    if is_needed(watch) then native.await(RETRY_AFTER) end
  end
end
