-- A queue as an executor: see lua/tidepool/view.lua. Its target is a client.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local outcomes = import "outcomes"

local A_DAY, LONGEST = 86400, 1e12 -- seconds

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

---@param client tidepool.redis.Client
---@param settings table
---@param name string
---@param delay number
---@param kind? "item"|"run"|"batch"
---@return fun(ids: string[], encoded: string[]): tidepool.Future[]
local function submitter(client, settings, name, delay, kind)
  local stored = outcomes.stored_options(settings)
  -- Released workers must leave alone what they would take for a plain call.
  local version = (kind == "run" or kind == "batch") and 2 or 1
  stored.is_item, stored.kind = kind == "item" or nil, version > 1 and kind or nil
  if kind == "batch" then stored.retries = nil end -- each item has its own
  local keep, encoded_options = settings.keep_results or A_DAY, native.encode(stored)
  return function(ids, encoded)
    local arguments = {
      client.watch.client,
      name,
      encoded_options,
      keep < LONGEST and milliseconds(keep) or "",
      milliseconds(delay),
      version,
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

local function after(client, settings, delay, fn, ...)
  core.check_delay(delay)
  local submit = submitter(client, settings, name_of(fn), delay)
  local encoded = outcomes.check_encoded("argument", native.encode(...))
  return submit({ tostring(settings.id or client:new_id()) }, { encoded })[1]
end

local function open_map(client, settings, fn, shape)
  if settings.id then core.raise_at_caller "option 'id' is for one job, not for a map" end
  local name = name_of(fn)
  local function open_jobs(kind, window)
    return import "map_jobs"(client, submitter(client, settings, name, 0, kind), window)
  end
  if not shape.batch then return open_jobs(shape.is_reduce and "run" or "item", shape.window) end
  -- An item that has failed in its batch has used one attempt.
  local later = setmetatable({
    retries = math.max((settings.retries or 0) - 1, 0),
    retry_delay = settings.retry_delay and 2 * settings.retry_delay,
  }, { __index = settings })
  local delay = math.min(settings.retry_delay or 0, settings.max_retry_delay or math.huge)
  local retry = (settings.retries or 0) > 0 and submitter(client, later, name, delay, "item")
  return import "map_batches"(open_jobs "batch", retry or nil, shape)
end

local FIRST_COME = "jobs start in the order in which they came"
local NO_WORKERS = "its workers belong to other programs"
local OUTLIVES = "its jobs outlive this script"
local NO_REPEATS = { "a stored job runs once", "pool:every, with a task that submits the job" }

---@type tidepool.Executor
return {
  noun = "queue",
  prepare = function(_, settings) return settings end,
  submit = function(client, settings, ...) return after(client, settings, 0, ...) end,
  after = after,
  open_map = open_map,
  reach = function()
    return { workers = 16, window = 64, shares_lists = false, reads_files = false }
  end,
  pool_of = function(client) return client.pool end,
  lacks = {
    every = NO_REPEATS,
    actor = { "a job may run on any worker, and more than once", "a pool's actor, or a database" },
    tasks = { "its jobs are not listed", "queue:stats and queue:failed" },
    when = { "a stored job cannot wait for others", "pool:when, which takes a queue's futures" },
    configure = { NO_WORKERS, "the flags of `tidepool serve`" },
    options = { NO_WORKERS, "the options of the pool that serves it" },
    prestart = { NO_WORKERS, "prestart on the pool that serves it" },
    wait_idle = { "other scripts may submit too", "tidepool.all on your own futures" },
    shutdown = { OUTLIVES, "queue:close" },
    shutdown_now = { OUTLIVES, "future:cancel, and then queue:close" },
    join = { NO_WORKERS, "queue:close" },
  },
  lacks_options = {
    priority = { FIRST_COME, "a second queue with workers of its own" },
    key = { "jobs on different machines do not wait for each other", "a queue with one worker" },
    retry_if = { "code never travels to a queue", "pcall in the job" },
    sandbox = { NO_WORKERS, "a sandboxed pool to serve it" },
    keep_going = NO_REPEATS,
    fixed_delay = NO_REPEATS,
  },
}
