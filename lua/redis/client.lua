-- What a queue and its views share: a connection, and the futures of its jobs.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Keys, Server, outcomes = import "keys", import "server", import "outcomes"
local tidepool = require "tidepool"

---@class tidepool.redis.Client
---@field name string
---@field keys tidepool.redis.Keys
---@field server tidepool.redis.Server
---@field pool tidepool.Pool of the futures and the listener
---@field watch tidepool.redis.Watch
---@field place string with its futures, so that any state can reach the queue
---@field listener? tidepool.Future
---@field made integer ids so far
---@field is_closed? boolean
local Client = {}
Client.__index = Client

---By their places, for the methods of futures.
---@type table<string, tidepool.redis.Client>
local clients = setmetatable({}, { __mode = "v" })

---@param url string
---@param name string
---@return tidepool.redis.Client
function Client.new(url, name)
  local address = import "address"(url)
  local self = setmetatable({
    name = name,
    keys = Keys.new(name),
    server = Server.new(address),
    pool = core.remote_pool(name, "tidepool.redis"),
    place = ("s4s4"):pack(url, name),
    made = 0,
    watch = {
      address = address,
      name = name,
      client = native.random_name(),
      futures = tidepool.store(),
      keys = tidepool.store(),
      sending = tidepool.store(),
      control = tidepool.channel(),
    },
  }, Client)
  clients[self.place] = self
  return self
end

---@param place string
---@return tidepool.redis.Client
function Client.at(place)
  local known = clients[place]
  if known and not known.is_closed then return known end
  local url, name = ("s4s4"):unpack(place)
  return Client.new(url, name)
end

function Client:check_open()
  if self.is_closed then
    error(core.make_error("closed", ("queue '%s' is closed"):format(core.label(self.name))))
  end
end

---@param words (string|number)[]
---@return any
function Client:call(words)
  self:check_open()
  return self.server:check(self.server:try(words))
end

---In the order of the script's reply.
Client.STATS = { "workers", "queued", "scheduled", "active", "completed", "failed", "cancelled" }

---@return table<string, integer> stats
---@return string[] workers
function Client:stats()
  local figures, stats = self:run("stats", {}), {}
  for place, name in ipairs(Client.STATS) do
    stats[name] = name == "workers" and #figures[place] or figures[place]
  end
  return stats, figures[1]
end

---@param script string
---@param ids string[]
---@param arguments? (string|number)[]
---@return any
function Client:run(script, ids, arguments)
  self:check_open()
  return self.server:check(self.server:try_script(script, self.keys:with(ids), arguments or {}))
end

---@return string
function Client:new_id()
  self.made = self.made + 1
  return ("%s-%d"):format(self.watch.client, self.made)
end

---@param watch tidepool.redis.Watch
---@param pool tidepool.Pool
local function listen(watch, pool)
  require "tidepool.redis"
  debug.getregistry()["tidepool.redis"] "listener"(watch, pool)
end

---An id can stand for one job after another. So only the first future of an id that this client made is
---kept under that id, and any other under a number of its own.
---@param id string
---@return tidepool.Future? future that has not ended
---@return string|integer key
function Client:open_future(id)
  local key = self.watch.keys:get(id) or id
  local future = self.watch.futures:get(key)
  return future and not future:wait(0) and future or nil, key
end

---@param id string
---@return integer
function Client:new_key(id)
  local watch = self.watch
  if #watch.keys > 2 * #watch.futures + 1000 then
    for former, key in pairs(watch.keys:snapshot()) do
      if not watch.futures:get(key) then watch.keys:set(former, nil) end
    end
  end
  self.made = self.made + 1
  watch.keys:set(id, self.made)
  return self.made
end

---The id may mean another job after this, so the future of the present one gets its outcome first.
---@param script "retry"|"forget"
---@param id string
---@return boolean
function Client:replace(script, id)
  local future = self:open_future(id)
  if future then future:status() end
  return self:run(script, { id }) == 1
end

---Runs `submit` or `watch` for these jobs. Their futures exist first, since an outcome may come before
---the reply does.
---@param script string
---@param name string for the futures
---@param ids string[]
---@param arguments (string|number)[]
---@param are_fresh? boolean the ids are from `new_id`, and unused
---@return (tidepool.Future|false)[] futures false for a job that `watch` did not find
function Client:follow(script, name, ids, arguments, are_fresh)
  self:check_open()
  local watch, futures, keys, are_new = self.watch, {}, {}, {}
  if not self.listener or self.listener:wait(0) then
    if self.listener then self.listener:get() end
    -- As a subtask, it would end with a task that is cancelled.
    self.listener = core.submit_apart(self.pool, listen, watch, self.pool)
  end
  for place, id in ipairs(ids) do
    if not are_fresh then
      futures[place], keys[place] = self:open_future(id)
    end
    if not futures[place] then
      futures[place], are_new[place] = core.remote_future(self.pool, name, id, self.place), true
      keys[place] = are_fresh and id or self:new_key(id)
      watch.sending:set(keys[place], true)
      watch.futures:set(keys[place], futures[place])
    end
  end
  local found, reason = self.server:try_script(script, self.keys:with(ids), arguments)
  for place, key in ipairs(keys) do
    local job = found and found[place]
    local is_absent = not job and (not found or script == "watch")
    if is_absent and are_new[place] then core.abandon(futures[place]) end
    if is_absent and are_new[place] or job and outcomes.resolve(futures[place], job[1], job[2]) then
      watch.futures:set(key, nil)
    end
    watch.sending:set(key, nil)
    futures[place] = not is_absent and futures[place]
  end
  self.server:check(found, reason)
  return futures
end

function Client:close()
  if self.is_closed then return end
  self.is_closed = true
  self.server:close()
  self.watch.control:close()
  for key, future in pairs(self.watch.futures:snapshot()) do
    local message = "queue '%s' was closed; job '%s' goes on"
    core.fail(future, "closed", message:format(core.label(self.name), core.label(future:id())))
    self.watch.futures:set(key, nil)
  end
  self.pool:close(0.1)
end

---Futures may outlive a queue that is only collected.
function Client:__gc()
  if not self.is_closed then pcall(self.watch.control.send, self.watch.control, true) end
end

return Client
