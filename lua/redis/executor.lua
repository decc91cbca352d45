-- A queue as an executor: see lua/tidepool/view.lua. Its target is a client.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local outcomes = import "outcomes"

local A_DAY, LONGEST = 86400, 1e12 -- seconds
local MOST_INPUTS, PAGE = 100000, 200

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

---@class tidepool.redis.Submission
---@field name string of the function
---@field delay? number
---@field kind? "item"|"run"|"batch"
---@field period? number
---@field inputs? integer
---@field restarts? boolean a stored job with its id is replaced if it has failed or was cancelled

---@param key any
---@return string?
local function stored_key(key)
  if type(key) == "number" then return "n" .. (math.tointeger(key) or ("%a"):format(key)) end
  return type(key) == "string" and "s" .. key or nil
end

---What a job has beside its usual fields. Released workers leave alone a job that has any.
---@param settings table
---@param submission tidepool.redis.Submission
---@param is_new boolean it has options that they would not know
---@param key any
---@return string
local function further_fields(settings, submission, is_new, key)
  local period, inputs = submission.period, submission.inputs ~= 0 and submission.inputs or nil
  ---@type (boolean|string)[]
  local list = { submission.restarts or false }
  for name, value in pairs {
    key = stored_key(key),
    priority = settings.priority ~= 0 and math.tointeger(settings.priority) or nil,
    period = period and milliseconds(period),
    keep_going = period and settings.keep_going and 1 or nil,
    fixed_delay = period and settings.fixed_delay and 1 or nil,
    inputs = inputs,
    waits = inputs,
  } do
    list[#list + 1], list[#list + 2] = name, tostring(value)
  end
  if #list > 1 or is_new then
    list[#list + 1], list[#list + 2] = "version", "2"
  end
  return native.encode(table.unpack(list)) --[[@as string]]
end

---@param client tidepool.redis.Client
---@param settings table
---@param submission tidepool.redis.Submission
---@return fun(ids: string[], encoded: string[], key: any): tidepool.Future[]
local function submitter(client, settings, submission)
  local stored, kind = outcomes.stored_options(settings), submission.kind
  stored.is_item, stored.kind = kind == "item" or nil, kind ~= "item" and kind or nil
  stored.retry_if = settings.retry_if and name_of(settings.retry_if)
  if kind == "batch" then
    stored.retries, stored.retry_if = nil, nil -- each item has its own
  end
  local keep, encoded_options = settings.keep_results or A_DAY, native.encode(stored)
  local is_new = (stored.kind or stored.retry_if) ~= nil
  local usual_fields = further_fields(settings, submission, is_new, settings.key)
  return function(ids, encoded, key)
    local arguments = {
      client.watch.client,
      submission.name,
      encoded_options,
      keep < LONGEST and milliseconds(keep) or "",
      milliseconds(submission.delay or 0),
      key and further_fields(settings, submission, is_new, key) or usual_fields,
    }
    table.move(encoded, 1, #encoded, #arguments + 1, arguments)
    return client:follow(
      "submit",
      settings.name or submission.name,
      ids,
      arguments,
      settings.id == nil
    )
  end
end

---@param client tidepool.redis.Client
---@param settings table
---@param submission tidepool.redis.Submission
---@param ... any
---@return tidepool.Future
local function submit_one(client, settings, submission, ...)
  if type(settings.id) == "function" then
    core.raise_at_caller "option 'id' may be a function only for a map"
  end
  local encoded = outcomes.check_encoded("argument", outcomes.encode(...))
  local id = tostring(settings.id or client:new_id())
  return submitter(client, settings, submission)({ id }, { encoded })[1]
end

local function after(client, settings, delay, fn, ...)
  delay = core.check_delay(delay)
  return submit_one(client, settings, { name = name_of(fn), delay = delay }, ...)
end

local function every(client, settings, period, fn, ...)
  if type(period) ~= "number" or period ~= period or period <= 0 then
    core.raise_at_caller "the period must be a number of seconds, more than 0"
  elseif not settings.id then
    core.raise_at_caller "queue:every needs the option 'id', by which it is replaced or ended"
  end
  local submission = { name = name_of(fn), delay = period, period = period, restarts = true }
  return submit_one(client, settings, submission, ...)
end

local function when(client, settings, futures, fn, ...)
  local ids = {}
  for place, future in ipairs(core.import("combinators").check_futures("queue:when", futures)) do
    local url, name = table.unpack(native.decode(core.place_of(future) or "") or {})
    if name ~= client.name or not url then
      local what = ("queue:when on [%d]"):format(place)
      core.refuse(what, "on a queue", "that future is not a job of this queue", "pool:when")
    end
    ids[place] = future:id()
  end
  if #ids > MOST_INPUTS then core.raise_at_caller "queue:when takes at most 100,000 futures" end
  local future = submit_one(client, settings, { name = name_of(fn), inputs = #ids }, ...)
  for first = 1, #ids, PAGE do
    local page = table.move(ids, first, math.min(first + PAGE - 1, #ids), 2, { future:id() })
    client:run("link", page, { first })
  end
  return future
end

local function open_map(client, settings, fn, shape)
  local name, id_of = name_of(fn), settings.id
  if id_of and (type(id_of) ~= "function" or shape.batch or shape.is_reduce) then
    core.raise_at_caller "option 'id' is not for a map, except as a function and with no batch"
  end
  local function open_jobs(kind, window)
    local submit =
      submitter(client, settings, { name = name, kind = kind, restarts = id_of ~= nil })
    return import "map_jobs"(client, submit, window, id_of)
  end
  if not shape.batch then return open_jobs(shape.is_reduce and "run" or "item", shape.window) end
  -- An item that has failed in its batch has used one attempt.
  local later = setmetatable({
    retries = math.max((settings.retries or 0) - 1, 0),
    retry_delay = settings.retry_delay and 2 * settings.retry_delay,
  }, { __index = settings })
  local delay = math.min(settings.retry_delay or 0, settings.max_retry_delay or math.huge)
  local retry = (settings.retries or 0) > 0
    and submitter(client, later, { name = name, delay = delay, kind = "item" })
  local retry_if = settings.retry_if
  return import "map_batches"(
    open_jobs "batch",
    retry or nil,
    type(retry_if) == "function" and retry_if or nil,
    shape
  )
end

local NO_WORKERS = "its workers belong to other programs"
local OUTLIVES = "its jobs outlive this script"

---@type tidepool.Executor
return {
  noun = "queue",
  prepare = function(_, settings) return settings end,
  submit = function(client, settings, ...) return after(client, settings, 0, ...) end,
  after = after,
  every = every,
  when = when,
  open_map = open_map,
  reach = function()
    return { workers = 16, window = 64, shares_lists = false, reads_files = false }
  end,
  pool_of = function(client) return client.pool end,
  lacks = {
    actor = { "a job may run on any worker, and more than once", "a pool's actor, or a database" },
    prestart = { NO_WORKERS, "prestart on the pool that serves it" },
    shutdown = { OUTLIVES, "queue:close" },
    shutdown_now = { OUTLIVES, "queue:purge" },
    join = { NO_WORKERS, "queue:wait_idle" },
  },
  lacks_options = {
    sandbox = { NO_WORKERS, "a sandboxed pool to serve it" },
    max_workers = { NO_WORKERS, "the flag --max-workers of `tidepool serve`" },
  },
}
