-- tidepool.redis: a queue, with the calls of a pool.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Client, options, outcomes = import "client", import "options", import "outcomes"

local A_DAY, LONGEST = 86400, 1e12 -- seconds

---@class tidepool.redis.View
---@field client tidepool.redis.Client
---@field settings table

---@type table<table, tidepool.redis.View>
local views = setmetatable({}, { __mode = "k" })

local methods = {}
local metatable = { __index = methods, __name = "tidepool.queue", __metatable = "tidepool.queue" }

---@param client tidepool.redis.Client
---@param settings table
---@return tidepool.redis.Queue
local function make_view(client, settings)
  local queue = setmetatable({}, metatable)
  views[queue] = { client = client, settings = settings }
  return queue
end

---@param queue any
---@return tidepool.redis.View
local function view_of(queue)
  if not views[queue] then
    core.raise_at_caller "a queue's method takes the queue first: call it with a colon"
  end
  return views[queue]
end

---@param id any
---@return string
local function check_id(id)
  if type(id) ~= "string" and math.type(id) ~= "integer" then
    core.raise_at_caller(("a job's id must be a string or an integer (got %s)"):format(type(id)))
  end
  return tostring(id)
end

---@param fn any
---@return string
local function name_of(fn)
  if type(fn) == "string" and #fn <= 1024 and fn:find "^[^\0]+%.[^.\0]+$" then return fn end
  if type(fn) ~= "function" then
    core.raise_at_caller 'a job must be a module\'s function, or its name, such as "jobs.resize"'
  end
  local module, field = core.field_of(fn)
  if not module or not field or field:find(".", 1, true) then
    local message = "code never travels to a queue, and this function is in no module: "
      .. "put it in a module that the workers have too"
    error(core.make_error("transfer", message))
  end
  return module .. "." .. field
end

---@param seconds number
---@return integer
local function milliseconds(seconds) return math.ceil(math.min(seconds, LONGEST) * 1000) end

---@param view tidepool.redis.View
---@param name string
---@param delay number
---@param is_item? true
---@return fun(ids: string[], encoded: string[]): tidepool.Future[]
local function submitter(view, name, delay, is_item)
  local client, settings, stored = view.client, view.settings, { is_item = is_item }
  for option in pairs(options.OF_JOB) do
    stored[option] = settings[option]
  end
  local keep, encoded_options = settings.keep_results or A_DAY, native.encode(stored)
  return function(ids, encoded)
    local arguments = {
      client.watch.client,
      name,
      encoded_options,
      keep < LONGEST and milliseconds(keep) or "",
      milliseconds(delay),
    }
    return client:follow(
      "submit",
      settings.name or name,
      ids,
      table.move(encoded, 1, #encoded, #arguments + 1, arguments),
      settings.id == nil
    )
  end
end

---@param queue tidepool.redis.Queue
---@param delay number
---@param fn function|string
---@param ... any
---@return tidepool.Future
function methods.after(queue, delay, fn, ...)
  local view = view_of(queue)
  core.check_delay(delay)
  local submit = submitter(view, name_of(fn), delay)
  local encoded = outcomes.check_encoded("argument", native.encode(...))
  return submit({ tostring(view.settings.id or view.client:new_id()) }, { encoded })[1]
end

function methods.submit(queue, ...) return methods.after(queue, 0, ...) end

function methods.with(queue, given)
  local view = view_of(queue)
  return make_view(view.client, options.check("queue:with", given, view.settings))
end

for _, kind in ipairs { "map", "imap" } do
  methods[kind] = function(queue, fn, ...)
    local view = view_of(queue)
    if view.settings.id then core.raise_at_caller "option 'id' is for one job, not for a map" end
    local submit = submitter(view, name_of(fn), 0, true)
    local function open_batch(_, _, length, window)
      return import "batch"(view.client, submit, length, window)
    end
    local target = { pool = view.client.pool, settings = view.settings, open_batch = open_batch }
    return core.import("map")[kind](target, fn, ...)
  end
end

function methods.future(queue, id)
  local client, text = view_of(queue).client, check_id(id)
  return client:follow("watch", core.label(text), { text }, { client.watch.client })[1] or nil
end

function methods.retry(queue, id)
  local is_queued = view_of(queue).client:replace("retry", check_id(id))
  return is_queued and methods.future(queue, id) or nil
end

function methods.forget(queue, id) return view_of(queue).client:replace("forget", check_id(id)) end

function methods.stats(queue) return (view_of(queue).client:stats()) end

-- The ids are read first, so that the loop may retry or forget them.
function methods.failed(queue)
  local client = view_of(queue).client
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
  import "worker"(view_of(queue).client, pool, settings)
end

function methods.close(queue) view_of(queue).client:close() end

metatable.__close = methods.close

return {
  ---@param url string
  ---@param given? tidepool.redis.Options
  ---@return tidepool.redis.Queue
  connect = function(url, given)
    local settings = options.check("connect", given)
    local client = Client.new(url, settings.name or "default")
    settings.name = nil
    import "inspection"(client)
    return make_view(client, settings)
  end,
}
