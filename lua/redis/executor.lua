-- A queue as an executor: see lua/tidepool/view.lua. Its target is a client.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local outcomes = import "outcomes"

local MOST_INPUTS, PAGE, BYTES_AT_ONCE = 100000, 200, 1 << 20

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

---@param client tidepool.redis.Client
---@param settings table
---@param submission tidepool.redis.Submission
local function submitter(client, settings, submission)
  submission.retry_if = settings.retry_if and name_of(settings.retry_if)
  return import "submission"(client, settings, submission)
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
  return submitter(client, settings, submission)({ id }, { encoded }, {})[1]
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

---What a future has come to is sent along, since its job may be gone by now, or its id in other use.
---@param client tidepool.redis.Client
---@param id string
---@param futures tidepool.Future[]
local function link(client, id, futures)
  local position = 1
  while futures[position] do
    ---@type string[], (string|integer)[], integer
    local ids, arguments, bytes = { id }, { position }, 0
    while futures[position] and #ids <= PAGE and bytes < BYTES_AT_ONCE do
      local future = futures[position]
      local state = future:wait(0) and future:status()
      local outcome = state == "done" and outcomes.encode((future:get())) or ""
      ids[#ids + 1], position, bytes = future:id(), position + 1, bytes + #outcome
      arguments[#arguments + 1], arguments[#arguments + 2] =
        state ~= "failed" and state or "", outcome
    end
    local server, keys = client.server, client.keys:with(ids)
    local other = server:check(
      client.durability:store(
        function(sequel) return server:try_script("link", keys, arguments, sequel) end
      )
    )
    if type(other) == "string" then
      local message = "the id '%s' stands for a call with an earlier job '%s' as its input: "
        .. "use another id, or forget that job first"
      error(core.make_error("rejected", message:format(core.label(id), core.label(other))))
    end
  end
end

local function when(client, settings, futures, fn, ...)
  local ids = {}
  futures = core.import("combinators").check_futures("queue:when", futures)
  for place, future in ipairs(futures) do
    local url, name = table.unpack(native.decode(core.place_of(future) or "") or {})
    if name ~= client.name or not url then
      local what = ("queue:when on [%d]"):format(place)
      core.refuse(what, "on a queue", "that future is not a job of this queue", "pool:when")
    end
    ids[place] = future:id()
  end
  if #ids > MOST_INPUTS then core.raise_at_caller "queue:when takes at most 100,000 futures" end
  local future = submit_one(client, settings, { name = name_of(fn), inputs = ids }, ...)
  link(client, assert(future:id()), futures)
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
  local retry = (settings.retries or 0) > 0
    and submitter(client, settings, { name = name, kind = "item" })
  return import "map_batches"(open_jobs "batch", retry or nil, shape)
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
    local function size_of(item) return #(outcomes.encode(item) or "") end
    return {
      workers = 16,
      window = 64,
      shares_lists = false,
      reads_files = false,
      size_of = size_of,
    }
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
