-- What a queue and its views share: a connection, and the futures of its jobs.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Keys, Server, outcomes = import "keys", import "server", import "outcomes"
local Durability = import "durability"
local tidepool = require "tidepool"

---@class tidepool.redis.Client
---@field name string
---@field keys tidepool.redis.Keys
---@field server tidepool.redis.Server
---@field durability tidepool.redis.Durability
---@field pool tidepool.Pool of the futures and the listener
---@field watch tidepool.redis.Watch
---@field place string with its futures, so that any state can reach the queue
---@field listener? tidepool.Future
---@field sweeps_at integer open futures
---@field made integer ids so far
---@field is_closed? boolean
local Client = {}
Client.__index = Client

---By their places, for the methods of futures.
---@type table<string, tidepool.redis.Client>
local clients = setmetatable({}, { __mode = "v" })

---@type table<tidepool.redis.Client, true>
local all = setmetatable({}, { __mode = "k" })

local FEW_FUTURES = 2000
local LISTENER_PATIENCE, LAST_NOTICE = 2, 1 -- seconds

---@param url string
---@param name string
---@param files { ca: string?, cert: string?, key: string? }
---@return tidepool.redis.Client
function Client.new(url, name, files)
  local address = import "address"(url, files)
  local self = setmetatable({
    name = name,
    keys = Keys.new(name),
    server = Server.new(address),
    pool = core.remote_pool(name, "tidepool.redis"),
    place = native.encode(url, name, address.tls or {}),
    sweeps_at = FEW_FUTURES,
    made = 0,
    watch = {
      address = address,
      name = name,
      client = native.random_name(),
      futures = tidepool.store(),
      keys = tidepool.store(),
      calls = tidepool.store(),
      sending = tidepool.store(),
      started = tidepool.channel(),
      control = tidepool.channel(),
    },
  }, Client)
  self.durability = Durability.new(self.server, self.keys.ready)
  clients[self.place], all[self] = self, true
  return self
end

---Here `key` names a file, so those for TLS are taken out before the options of jobs are checked.
---@param url string
---@param given? table
---@return tidepool.redis.Client, table settings
function Client.connect(url, given)
  local options, files, rest = core.import "options", {}, type(given) == "table" and {} or given
  for name, value in pairs(type(given) == "table" and given or {}) do
    local is_file = name == "ca" or name == "cert" or name == "key"
    if is_file and type(value) ~= "string" then
      core.raise_at_caller(("option '%s' must be a path"):format(name))
    end
    (is_file and files or rest)[name] = value
  end
  local settings = options.check("connect", rest, nil, import "executor")
  local client = Client.new(url, settings.name or "default", files)
  settings.name = nil
  client.server:check(client.server:open())
  return client, settings
end

---@param place string
---@return tidepool.redis.Client
function Client.at(place)
  local known = clients[place]
  if known and not known.is_closed then return known end
  return Client.new(table.unpack(assert(native.decode(place))))
end

---@return tidepool.redis.Client[]
function Client.list_open()
  local list = {}
  for client in pairs(all) do
    list[#list + 1] = not client.is_closed and client or nil
  end
  return list
end

function Client:check_open()
  if self.is_closed then
    error(core.make_error("closed", ("queue '%s' is closed"):format(core.label(self.name))))
  end
end

---For a read, which a server that has become a replica would answer too.
---@param words (string|number)[]
---@return any
function Client:call(words)
  self:run("check", {})
  return self.server:check(self.server:try(words))
end

---In the order of the script's reply.
Client.STATS = { "workers", "queued", "scheduled", "active", "completed", "failed", "cancelled" }

---@return table<string, number> stats
---@return string[] consumers
---@return boolean has_inputs_to_pass_on
function Client:stats()
  local figures, stats = self:run("stats", {}), {}
  for place, name in ipairs(Client.STATS) do
    stats[name] = name == "workers" and #figures[place] or figures[place]
  end
  stats.oldest = tonumber(figures[8]) / 1000
  return stats, figures[1], figures[9] > 0
end

---@return number? rate
---@return boolean is_paused
function Client:settings()
  local rate, paused =
    table.unpack(self:call { "HMGET", self.keys.prefix .. "settings", "rate", "paused" })
  return tonumber(rate or ""), paused ~= false
end

---@param id string
---@return boolean is_cancelled by this call
function Client:cancel(id)
  return self:run("cancel", { id }, { (native.encode(native.random_name())) }) == 1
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
  return true -- its changes to `watch` are its own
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
      if not watch.futures:get(key) then
        watch.keys:set(former, nil)
        watch.calls:set(former, nil)
      end
    end
  end
  self.made = self.made + 1
  watch.keys:set(id, self.made)
  return self.made
end

---Asks the server, and ends the future if its job has ended.
---@param future tidepool.Future
---@param id string
---@return string? state
function Client:settle(future, id)
  local job = self:run("watch", { id }, { self.watch.client, self.watch.calls:get(id) })[1]
  if job then
    outcomes.resolve(future, job[1], job[2])
    return job[1]
  end
  future:wait(LAST_NOTICE) -- a job that is not kept is deleted as its outcome is sent
  outcomes.fail_as_gone(future, id)
end

---The id may mean another job after it is retried or forgotten, so the future of the present one gets
---its outcome first.
---@param id string
function Client:settle_future(id)
  local future = self:open_future(id)
  if future then self:settle(future, id) end
end

---Passes the outcomes of jobs that have ended to some of those that wait for them.
---@return boolean may_have_more
function Client:pass_on_inputs()
  local ids, positions = {}, {}
  for place, edge in ipairs(self:run("edges", {})) do
    ids[2 * place - 1], positions[place], ids[2 * place] = table.unpack(edge)
  end
  return #ids > 0 and self:run("settle", ids, positions) == 1
end

---@param ids string[]
---@return integer count of those that had failed
function Client:retry(ids)
  local token = native.random_name()
  while true do
    local count = self:run("retry", ids, { token })
    if count then return count end
    self:pass_on_inputs()
  end
end

---@param ids string[]
---@param status? string that they must have; otherwise any that is over
---@return integer count
function Client:delete(ids, status)
  local count, needed = table.unpack(self:run("delete", ids, { status }))
  while #needed > 0 do
    self:pass_on_inputs()
    local more = self:run("delete", needed)
    count, needed = count + more[1], more[2]
  end
  return count
end

---Nobody could read the outcome of a future that only this client still holds.
function Client:drop_unused_futures()
  local futures = self.watch.futures
  for key, future in pairs(futures:snapshot()) do
    if core.abandon_if_unused(future) then futures:set(key, nil) end
  end
  self.sweeps_at = 2 * #futures + FEW_FUTURES
end

---@return tidepool.redis.Watch
function Client:start_listening()
  self:check_open()
  local watch = self.watch
  if not self.listener or self.listener:wait(0) then
    if self.listener then self.listener:get() end
    -- As a subtask, it would end with a task that is cancelled.
    self.listener = core.submit_apart(self.pool, listen, watch, self.pool)
    watch.started:receive(LISTENER_PATIENCE) -- a job that is not kept has only its notice
  end
  if #watch.futures > self.sweeps_at then self:drop_unused_futures() end
  return watch
end

---Gives futures for the jobs that `send` submits or watches. They exist first, since an outcome may come
---before the reply does.
---@param name string for the futures
---@param ids string[]
---@param send fun(): table?, string? gives what the script `submit` or `watch` does
---@param kind "fresh"|"named"|"watched" the first is for ids from `new_id` that are unused
---@return (tidepool.Future|false)[] futures false for a job that `watch` did not find
function Client:follow(name, ids, send, kind)
  local watch, futures, keys, are_new = self:start_listening(), {}, {}, {}
  for place, id in ipairs(ids) do
    if kind ~= "fresh" then
      futures[place], keys[place] = self:open_future(id)
      if futures[place] and not watch.sending:get(keys[place]) then
        self:settle(futures[place], id)
      end
    end
    if not futures[place] or futures[place]:wait(0) then
      futures[place], are_new[place] = core.remote_future(self.pool, name, id, self.place), true
      keys[place] = kind == "fresh" and id or self:new_key(id)
      if kind ~= "fresh" then watch.calls:set(id, nil) end
      watch.sending:set(keys[place], true)
      watch.futures:set(keys[place], futures[place])
    end
  end
  local ok, found, reason = pcall(send)
  for place, key in ipairs(keys) do
    local job = ok and found and found[place]
    local is_absent = not job and (not (ok and found) or kind == "watched")
    local is_stored = type(job) == "table"
    if job and kind ~= "fresh" then
      watch.calls:set(ids[place], is_stored and job[3] or not is_stored and job or nil)
    end
    if is_absent and are_new[place] then core.abandon(futures[place]) end
    if
      is_absent and are_new[place]
      or job and is_stored and outcomes.resolve(futures[place], job[1], job[2])
    then
      watch.futures:set(key, nil)
    end
    watch.sending:set(key, nil)
    futures[place] = not is_absent and futures[place]
  end
  if not ok then error(found, 0) end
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
