-- tidepool.redis: a queue, with the calls of a pool.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Client, executor, outcomes = import "client", import "executor", import "outcomes"
local options = core.import "options"

---@type tidepool.ViewClass
local Queue = core.import("view").class_for(executor, "tidepool.queue")
local methods = Queue.methods

---@param queue any
---@return tidepool.redis.Client
local function client_of(queue) return Queue.view_of(queue).target end

---@param id any
---@return string
local function check_id(id)
  if type(id) ~= "string" and math.type(id) ~= "integer" then
    core.raise_at_caller(("a job's id must be a string or an integer (got %s)"):format(type(id)))
  end
  return tostring(id)
end

function methods.future(queue, id)
  local client, text = client_of(queue), check_id(id)
  local function watch()
    return client.server:try_script("watch", client.keys:with { text }, { client.watch.client })
  end
  return client:follow(core.label(text), { text }, watch, "watched")[1] or nil
end

function methods.retry(queue, id)
  local client, text = client_of(queue), check_id(id)
  client:settle_future(text)
  return client:retry { text } == 1 and methods.future(queue, id) or nil
end

function methods.forget(queue, id)
  local client, text = client_of(queue), check_id(id)
  client:settle_future(text)
  local state = client:call { "HGET", client.keys:job(text), "state" }
  local was_over = state == "done" or state == "failed" or state == "cancelled"
  return client:delete { text } == 1 or was_over and client.server.was_repeated == true
end

function methods.tasks(queue, ...) return import("listing").tasks(client_of(queue), ...) end

function methods.purge(queue, status) return import("listing").purge(client_of(queue), status) end

function methods.configure(queue, given)
  local settings, words = options.check("queue:configure", given, nil, executor), {}
  for name, value in pairs(settings) do
    local is_unset = value == false or value == math.huge
    words[#words + 1], words[#words + 2] =
      name, is_unset and "" or value == true and 1 or ("%.17g"):format(value):gsub(",", ".")
  end
  client_of(queue):run("configure", {}, words)
end

function methods.options(queue)
  local client = client_of(queue)
  local rate, is_paused = client:settings()
  local settings = options.check("queue:with", nil, Queue.view_of(queue).settings)
  settings.name, settings.rate, settings.paused = client.name, rate or math.huge, is_paused
  return settings
end

function methods.wait_idle(queue, timeout)
  local client, pause = client_of(queue), 0.001
  local deadline = core.deadline(timeout) / 1e9
  while true do
    local stats, _, has_inputs_to_pass_on = client:stats()
    if stats.queued + stats.active == 0 and not has_inputs_to_pass_on then return true end
    if core.now() >= deadline then return false end
    require("tidepool").sleep(math.max(math.min(pause, deadline - core.now()), 0))
    pause = math.min(2 * pause, 0.1)
  end
end

function methods.stats(queue) return (client_of(queue):stats()) end

-- The ids are read first, so that the loop may retry or forget them.
function methods.failed(queue)
  local client = client_of(queue)
  local ids, place = client:call { "ZRANGE", client.keys.failed, 0, -1 }, 0
  return function()
    while place < #ids do
      place = place + 1
      local job = client:call { "HMGET", client.keys:job(ids[place]), "state", "outcome" }
      if job[1] == "failed" then return ids[place], outcomes.to_error(job[2]) end
    end
  end
end

function methods.serve(queue, pool, given)
  local settings = options.check("queue:serve", given)
  if not settings.allow then
    core.raise_at_caller "queue:serve needs the option 'allow': the modules that jobs may name"
  end
  import "serve"({ client_of(queue) }, pool, settings)
end

function methods.close(queue) client_of(queue):close() end

Queue.metatable.__close = methods.close

---@param url string
---@param given table
---@param settings table
---@return tidepool.redis.Queue
local function rebuild(url, given, settings)
  return require("tidepool.redis").connect(url, given):with(settings)
end

function Queue.metatable.__transfer(queue)
  local view = Queue.view_of(queue)
  local url, name, files = table.unpack(assert(native.decode(view.target.place)))
  files.name = name
  return rebuild, url, files, view.settings
end

core.add_metrics(function() return import "metrics"(Client.list_open()) end)

return {
  ---@param url string
  ---@param given? tidepool.redis.Options
  ---@return tidepool.redis.Queue
  connect = function(url, given)
    local client, settings = Client.connect(url, given)
    return Queue.new(client, settings)
  end,
}
