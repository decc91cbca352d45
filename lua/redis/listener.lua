-- The task that ends a queue's futures. The server publishes each outcome to the clients that watch the
-- job. That is lost while a connection is down, so after each new one it asks about every open future.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Keys, Server, outcomes = import "keys", import "server", import "outcomes"
local route = import "route"

local QUIET, LOOK_EVERY, RETRY_AFTER, AUDIT_AFTER, PAGE = 5, 0.25, 0.1, 30, 200
local SENDING_TAKES, PATIENCE_WITH_FORMER = 0.001, 1

---What a queue shares with its listener.
---@class tidepool.redis.Watch
---@field address tidepool.redis.Address
---@field name string
---@field client string
---@field futures tidepool.Store by key, until they end; see Client:open_future
---@field keys tidepool.Store by id, where that is not the key itself
---@field calls tidepool.Store by id, the digest of the call that its future is of
---@field sending tidepool.Store the keys of jobs that the server may not have yet
---@field started tidepool.Channel closed once the listener has tried to subscribe
---@field control tidepool.Channel closed to stop at once; a value lets it stop once no future is open

---@param watch tidepool.redis.Watch
---@param key string|integer
---@param state string
---@param bytes string|false
local function resolve(watch, key, state, bytes)
  local future = watch.futures:get(key)
  if future and outcomes.resolve(future, state, bytes) then watch.futures:set(key, nil) end
end

---The futures of jobs that the server does not have, by key.
---@type table<string|integer, tidepool.Future>
local missing = {}

---Jobs to ask about once they have been sent, by key, each with its last notice. That notice may be of
---an earlier job with the id, and the job's own may have come before we subscribed.
---@type table<string|integer, { state: string?, bytes: string|false|nil }>
local unchecked = {}

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@param keys (string|integer)[]
---@return boolean answered
local function ask_about(watch, server, keys)
  for first = 1, #keys, PAGE do
    local ids, asked, arguments = {}, {}, { watch.client }
    for place = first, math.min(#keys, first + PAGE - 1) do
      local key = keys[place]
      local future = watch.futures:get(key)
      if not future then
        unchecked[key] = nil
      elseif watch.sending:get(key) then
        unchecked[key] = unchecked[key] or {}
      elseif not missing[key] then
        ids[#ids + 1] = future:id()
        asked[#ids] = { key = key, future = future }
        arguments[#ids + 1] = watch.calls:get(ids[#ids]) or ""
      end
    end
    local found = #ids == 0 and {}
      or server:try_script("watch", Keys.new(watch.name):with(ids), arguments)
    if not found then return false end
    for place, job in ipairs(asked) do
      if found[place] then
        unchecked[job.key] = nil
        resolve(watch, job.key, found[place][1], found[place][2])
      else
        missing[job.key] = job.future
      end
    end
  end
  return true
end

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@return boolean answered
local function audit(watch, server)
  local keys = {}
  for key in pairs(watch.futures:snapshot()) do
    keys[#keys + 1] = key
  end
  local has_answered = ask_about(watch, server, keys)
  collectgarbage() -- a handle that is left here would keep the client from dropping its future
  return has_answered
end

---@param watch tidepool.redis.Watch
---@param message string an id, a state and an outcome for each job; false for a large outcome
local function read_notice(watch, message)
  local list = native.decode(message) or { n = 0 }
  for at = 1, list.n - 2, 3 do
    local id, state = tostring(list[at]), list[at + 1]
    local key, bytes = watch.keys:get(id) or id, type(list[at + 2]) == "string" and list[at + 2]
    if bytes then resolve(watch, id, state, bytes) end
    if key ~= id or not bytes then unchecked[key] = { state = state, bytes = bytes } end
  end
end

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@return boolean answered
local function check_notices(watch, server)
  local keys = {}
  for key in pairs(unchecked) do
    keys[#keys + 1] = not watch.sending:get(key) and key or nil
  end
  return ask_about(watch, server, keys)
end

---Reads every notice that the server has sent so far: those come before its answer to a PING.
---@param watch tidepool.redis.Watch
---@param subscriber tidepool.redis.Server is closed if it does not answer
---@param patience number
local function catch_up(watch, subscriber, patience)
  local socket, has_pinged = subscriber.socket, false
  while socket do
    -- What has arrived is read first, since a PING that cannot be sent closes the connection.
    local kind, reply = socket:receive(0)
    if kind == "nothing" and has_pinged then
      kind, reply = route.receive(socket, patience)
    end
    if kind == "nothing" then
      has_pinged = true
      socket:send { "PING", "caught up" }
    elseif kind ~= "reply" then
      return subscriber:close()
    elseif reply[1] == "message" then
      read_notice(watch, reply[3])
    elseif reply[2] == "caught up" then
      return
    end
  end
end

---A job that is not kept is deleted as its notice is sent, so it is lost only if there is no notice.
---@param watch tidepool.redis.Watch
---@param subscriber tidepool.redis.Server
local function end_missing(watch, subscriber)
  if not next(missing) then return end
  catch_up(watch, subscriber, QUIET)
  for key, future in pairs(missing) do
    local notice = unchecked[key] or {}
    if not (notice.bytes and outcomes.resolve(future, notice.state, notice.bytes)) then
      outcomes.fail_as_gone(future, future:id())
    end
    watch.futures:set(key, nil)
    unchecked[key] = nil
  end
  missing = {}
end

---@param watch tidepool.redis.Watch
---@return boolean
local function is_needed(watch)
  if #watch.control > 0 then return #watch.futures > 0 end
  return select(2, watch.control:receive(0)) ~= "closed"
end

local has_warned = false

---A mistyped name would otherwise be a wait with no word.
---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@param pool tidepool.Pool
local function warn_if_unserved(watch, server, pool)
  if has_warned or #watch.futures == 0 then return end
  local figures = server:try_script("stats", Keys.new(watch.name):with {}, {})
  if figures and #figures[1] == 0 and figures[2] > 0 then
    has_warned = true
    local message = "queue '%s' has no workers: its jobs wait for `tidepool serve` with that --name"
    core.warn(pool, message:format(core.label(watch.name)))
  end
end

---@param watch tidepool.redis.Watch
---@return tidepool.redis.Server?
local function subscribe(watch)
  local subscriber, prefix = Server.new(watch.address), Keys.new(watch.name).prefix
  -- In a Cluster, EXISTS leads to the node that sends the notices, so that PING cannot overtake them.
  local is_subscribed = subscriber:try { "EXISTS", prefix }
    and subscriber:try { "SUBSCRIBE", prefix .. watch.client }
  if is_subscribed then return subscriber end
  subscriber:close()
end

---Returns when the subscriber may no longer be on the primary, or the listener is not needed any more.
---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@param subscriber tidepool.redis.Server
---@param pool tidepool.Pool
local function listen(watch, server, subscriber, pool)
  local keys = Keys.new(watch.name)
  local is_sound = server:try { "EXISTS", keys.prefix } -- connects, so that a later change shows
  local asking = server.socket
  local heard_at, audited_at, checked_at, has_pinged = core.now(), core.now(), 0, false
  while is_sound and is_needed(watch) do
    is_sound = check_notices(watch, server)
    end_missing(watch, subscriber)
    local socket = subscriber.socket
    if not (is_sound and socket) then return end
    local kind, reply = socket:receive(0)
    if kind == "nothing" and core.now() - heard_at < (has_pinged and 2 * QUIET or QUIET) then
      -- A server that becomes a replica keeps its subscribers, and tells them nothing.
      if #watch.futures > 0 and core.now() - math.max(heard_at, checked_at) >= LOOK_EVERY then
        is_sound, checked_at = server:try_script("check", keys:with {}, {}), core.now()
      end
      is_sound = is_sound and server.socket == asking and not subscriber:leave_if_moved()
      native.await(
        not is_sound and 0 or next(unchecked) and SENDING_TAKES or LOOK_EVERY,
        socket:descriptor(),
        #watch.control == 0 and watch.control:pollfd() or nil
      )
    elseif kind == "nothing" then
      is_sound, has_pinged = not has_pinged and socket:send { "PING" } ~= nil, true
      warn_if_unserved(watch, server, pool)
    else
      is_sound, heard_at, has_pinged = kind == "reply", core.now(), false
      if is_sound and reply[1] == "message" then read_notice(watch, reply[3]) end
    end
    -- A job can also vanish, and nobody is told of that.
    if is_sound and core.now() - audited_at > AUDIT_AFTER + #watch.futures / 1000 then
      is_sound, audited_at = audit(watch, server), core.now()
    end
  end
end

---@param watch tidepool.redis.Watch
---@param pool tidepool.Pool
return function(watch, pool)
  local server <close> = Server.new(watch.address)
  local subscriber = Server.new(watch.address)
  while is_needed(watch) do
    -- A job that is not kept has only its notice, so one subscription lasts until the next has begun.
    local successor = subscribe(watch)
    watch.started:close()
    local has_answered = audit(watch, server)
    if successor then
      catch_up(watch, subscriber, PATIENCE_WITH_FORMER)
      subscriber:close()
      subscriber = successor
      if has_answered then listen(watch, server, subscriber, pool) end
    end
    end_missing(watch, subscriber)
    if is_needed(watch) then native.await(RETRY_AFTER) end
  end
  subscriber:close()
end
