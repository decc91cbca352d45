-- isolation = "none": tasks that run at once, in the caller's own state.
---@type tidepool.Core
local core = ...

---A pool's own functions, by its number. They are not copied, so that they may be spies.
---@type table<integer, tidepool.Options>
local own_options = setmetatable({}, { __mode = "v" })

---Keeps those alive.
---@type table<tidepool.Pool, tidepool.Options>
local anchors = setmetatable({}, { __mode = "k" })

---@param pool tidepool.Pool
---@return tidepool.Options
local function options_of(pool)
  local options = own_options[core.number_of(pool)]
  if not options then
    core.raise_at_caller 'a pool with isolation = "none" works only in the state that made it'
  end
  anchors[pool] = options
  return options
end

---Gives the callback's answer, or false if it raised.
---@param pool tidepool.Pool
---@param role string
---@param callback function
---@param err tidepool.Error
---@param future tidepool.Future
---@return any
local function call_back(pool, role, callback, err, future)
  err.name = core.name_of(future)
  local ok, answer = pcall(callback, err)
  if not ok then
    local both = "%s failed: %s\nit was called because task '%s' failed: %s"
    core.warn(pool, both:format(role, answer, err.name, err), true)
  end
  return ok and answer
end

---@param pool tidepool.Pool
---@param future tidepool.Future
---@return tidepool.Future
local function report(pool, future)
  local on_error = options_of(pool).on_error
  if on_error and future:status() == "failed" then
    call_back(pool, "on_error", on_error, select(2, future:result()), future)
  end
  return future
end

---@param fn any
local function check_function(fn)
  if not core.is_callable(fn) then
    core.raise_at_caller(("a task must be a function (got %s)"):format(type(fn)))
  end
end

---@param pool tidepool.Pool
---@param future tidepool.Future
---@param fn function
---@param ... any
---@return tidepool.Error?
local function attempt(pool, future, fn, ...)
  local options = options_of(pool)
  if options.init then
    local init = options.init --[[@as function]]
    options.init = nil
    local err = core.attempt(future, function() init() end)
    if err then
      options.init = init
      return err
    end
  end
  return core.attempt(future, fn, ...)
end

---@param pool tidepool.Pool
---@param request? userdata
---@param future tidepool.Future
---@param fn function
---@param ... any
---@return tidepool.Future
local function run(pool, request, future, fn, ...)
  local retries = core.request_option(request, "retries") or pool:options().retries
  local retry_if = core.request_option(request, "retry_if") or options_of(pool).retry_if
  local err = attempt(pool, future, fn, ...)
  while
    err
    and retries > 0
    and (err.kind == "error" or err.kind == "timeout" or err.kind == "crashed")
    and (not retry_if or call_back(pool, "retry_if", retry_if, err, future))
  do
    retries, err = retries - 1, attempt(pool, future, fn, ...)
  end
  core.complete(future, not err)
  return report(pool, future)
end

local inline = {}

---@param pool tidepool.Pool
---@param options tidepool.Options
function inline.adopt(pool, options)
  anchors[pool] = { init = options.init, on_error = options.on_error, retry_if = options.retry_if }
  own_options[core.number_of(pool)] = anchors[pool]
end

---@param pool tidepool.Pool
---@param request? userdata
---@param fn function
---@param ... any
---@return tidepool.Future
function inline.submit(pool, request, fn, ...)
  check_function(fn)
  options_of(pool)
  return run(pool, request, core.open_job(pool, request, fn), fn, ...)
end

---@param pool tidepool.Pool
---@param request? userdata
---@param delay number
---@param ... any
---@return tidepool.Future
function inline.after(pool, request, delay, ...)
  core.check_delay(delay)
  return inline.submit(pool, request, ...)
end

function inline.every()
  core.raise_at_caller 'pool:every cannot work with isolation = "none": it would never return'
end

---@param pool tidepool.Pool
---@param request? userdata
---@param futures tidepool.Future[]
---@param fn function
---@param ... any
---@return tidepool.Future
function inline.when(pool, request, futures, fn, ...)
  core.check_futures(futures)
  check_function(fn)
  for future in core.import("combinators").as_completed(futures) do
    if future:status() ~= "done" then
      return report(pool, core.open_job(pool, request, fn, futures))
    end
  end
  local arguments = table.pack(...)
  local function call()
    local all = table.move(arguments, 1, arguments.n, #futures + 1, {})
    for index, future in ipairs(futures) do
      all[index] = future:get()
    end
    return fn(table.unpack(all, 1, #futures + arguments.n))
  end
  return run(pool, request, core.open_job(pool, request, fn), call)
end

---Stands in for src/bind/map.c's batch. Each item runs when its result is asked for.
---@param pool tidepool.Pool
---@param fn function
---@param length? integer
---@return tidepool.Batch
function inline.batch(pool, fn, length)
  check_function(fn)
  options_of(pool)
  local batch, index = { close = function() end }, 0

  local function call(item)
    local value, reason = fn(item)
    if value == nil and reason ~= nil then error(reason, 0) end
    return value
  end

  function batch.feed(_, request, item)
    if item == nil then
      length = index
      return
    end
    index = index + 1
    return index, run(pool, request, core.open_job(pool, request, fn), call, item):result()
  end

  function batch.advance(_, request, list)
    if index == length then return end
    if not list then return false end
    return batch:feed(request, list[index + 1])
  end

  return batch
end

return inline
