-- The task that ends a queue's futures. The server publishes each outcome to the clients that watch the
-- job. That is lost while a connection is down, so after each new one it asks about every open future.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Keys, Server, outcomes = import "keys", import "server", import "outcomes"

local QUIET, LOOK_EVERY, RETRY_AFTER, AUDIT_AFTER, PAGE = 5, 0.25, 0.1, 30, 200
local SENDING_TAKES = 0.001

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

---Jobs that the server does not have. One that is not kept is deleted as its notice is sent, so each is
---lost only if no notice comes before the answer to a later PING.
---@alias tidepool.redis.Missing { key: string|integer, future: tidepool.Future }[]

---@type tidepool.redis.Missing, tidepool.redis.Missing
local missing, missing_at_ping = {}, {}

---Jobs to ask about once they have been sent, by id, each with its last notice's state and outcome. That
---notice may be of an earlier job with the id, and the job's own may have come before we subscribed.
---@type table<string, any[]>
local unchecked = {}

---@param watch tidepool.redis.Watch
---@param jobs tidepool.redis.Missing
local function fail_as_gone(watch, jobs)
  for place, job in ipairs(jobs) do
    outcomes.fail_as_gone(job.future, job.future:id())
    watch.futures:set(job.key, nil)
    jobs[place] = nil
  end
end

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@param keys (string|integer)[]
---@return boolean answered
local function ask_about(watch, server, keys)
  for first = 1, #keys, PAGE do
    local ids, asked = {}, {}
    for place = first, math.min(#keys, first + PAGE - 1) do
      local key = keys[place]
      local future = watch.futures:get(key)
      if future then
        ids[#ids + 1] = future:id()
        asked[#ids] = { key = key, future = future, was_sent = not watch.sending:get(key) }
        asked[#ids].digest = watch.calls:get(ids[#ids])
      end
    end
    local found = server:try_script("watch", Keys.new(watch.name):with(ids), { watch.client })
    if not found then return false end
    for place, job in ipairs(asked) do
      if job.was_sent and outcomes.is_of_call(found[place], job.digest) then
        resolve(watch, job.key, found[place][1], found[place][2])
      elseif job.was_sent then
        local last = unchecked[ids[place]] -- a job that is not kept is gone at once
        if last and last[2] then outcomes.resolve(job.future, last[1], last[2]) end
        missing[#missing + 1] = job
      else
        unchecked[ids[place]] = unchecked[ids[place]] or {}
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
---@param server tidepool.redis.Server
---@param message string an id, a state and an outcome for each job; false for a large outcome
---@return boolean is_complete
local function read_notice(watch, server, message)
  local list, to_ask = native.decode(message) or { n = 0 }, {}
  for at = 1, list.n - 2, 3 do
    local id, state, bytes = tostring(list[at]), list[at + 1], list[at + 2]
    if type(bytes) == "string" then
      resolve(watch, id, state, bytes)
    else
      to_ask[#to_ask + 1] = id
    end
    unchecked[id] = watch.keys:get(id) and { state, bytes }
  end
  return ask_about(watch, server, to_ask)
end

---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@return boolean answered
local function check_notices(watch, server)
  local ids, keys = {}, {}
  for id in pairs(unchecked) do
    local key = watch.keys:get(id) or id
    if not watch.sending:get(key) then
      ids[#ids + 1], keys[#ids + 1] = id, key
    end
  end
  if not ask_about(watch, server, keys) then return false end
  for _, id in ipairs(ids) do
    unchecked[id] = nil
  end
  return true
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

---Returns when the connection fails, or the listener is not needed any more.
---@param watch tidepool.redis.Watch
---@param server tidepool.redis.Server
---@param pool tidepool.Pool
local function listen_once(watch, server, pool)
  local subscriber <close> = Server.new(watch.address)
  local prefix = Keys.new(watch.name).prefix
  -- In a Cluster, EXISTS leads to the node that sends the notices, so that PING cannot overtake them.
  local is_subscribed = subscriber:try { "EXISTS", prefix }
    and subscriber:try { "SUBSCRIBE", prefix .. watch.client }
  watch.started:close()
  local socket, is_sound = subscriber.socket, audit(watch, server) and is_subscribed
  local heard_at, audited_at, has_pinged = core.now(), core.now(), false
  local asking, checked_at = server.socket, 0
  while socket and is_sound and is_needed(watch) do
    if #missing > 0 and #missing_at_ping == 0 then
      missing, missing_at_ping = missing_at_ping, missing
      if not socket:send { "PING", "missing" } then break end
    end
    local kind, reply = socket:receive(0)
    if kind == "nothing" and core.now() - heard_at < (has_pinged and 2 * QUIET or QUIET) then
      -- A server that becomes a replica keeps its subscribers, and tells them nothing.
      if #watch.futures > 0 and core.now() - math.max(heard_at, checked_at) >= LOOK_EVERY then
        is_sound, checked_at =
          server:try_script("check", Keys.new(watch.name):with {}, {}), core.now()
      end
      is_sound = is_sound and server.socket == asking and not subscriber:leave_if_moved()
      native.await(
        not is_sound and 0 or next(unchecked) and SENDING_TAKES or LOOK_EVERY,
        socket:descriptor(),
        #watch.control == 0 and watch.control:pollfd() or nil
      )
    elseif kind == "nothing" then
      is_sound, has_pinged = not has_pinged and socket:send { "PING" }, true
      warn_if_unserved(watch, server, pool)
    else
      heard_at, has_pinged = core.now(), false
      is_sound = kind == "reply" and (reply[1] ~= "message" or read_notice(watch, server, reply[3]))
      if is_sound and reply[2] == "missing" then fail_as_gone(watch, missing_at_ping) end
    end
    is_sound = is_sound and check_notices(watch, server)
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
  while is_needed(watch) do
    listen_once(watch, server, pool)
    fail_as_gone(watch, missing_at_ping)
    fail_as_gone(watch, missing)
    if is_needed(watch) then native.await(RETRY_AFTER) end
  end
end
