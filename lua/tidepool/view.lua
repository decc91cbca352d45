-- The calls that work wherever a task runs, written once above an executor. A view is an executor's
-- target with options for the tasks submitted through it: what pool:with gives, and every queue.
---@type tidepool.Core
local core = ...

---What a kind of backend provides. Each function takes the target first, and all but `prepare` take
---what that gave, or nil, next.
---@class tidepool.Executor
---@field noun string for messages
---@field prepare fun(target: any, settings: tidepool.TaskOptions): any
---@field submit function
---@field after function
---@field every? function
---@field when? function
---@field actor? function
---@field open_map fun(target: any, request: any, fn: any, map: tidepool.MapShape): tidepool.MapTasks
---@field reach fun(target: any): tidepool.Reach
---@field pool_of fun(target: any): tidepool.Pool whose warnings are the target's
---@field lacks? table<string, string[]> for a call: why it cannot work, and what to use instead
---@field lacks_options? table<string, string[]> the same for options

---@class tidepool.View
---@field executor tidepool.Executor
---@field target any
---@field settings tidepool.TaskOptions
---@field request any
---@field has_key_function? boolean

---Kept out of the objects that scripts hold, which then have only methods.
---@type table<table, tidepool.View>
local views = setmetatable({}, { __mode = "k" })

---Threads, worker processes and isolation = "none". They part in C, under the scheduler.
---@type tidepool.Executor
local POOL = {
  noun = "pool",
  prepare = core.request,
  submit = core.submit,
  after = core.after,
  every = core.every,
  when = core.when,
  actor = core.actor,
  open_map = core.open_map,
  pool_of = function(pool) return pool end,
  reach = function(pool)
    local options = pool:options()
    local workers = math.min(options.max_workers, 256)
    local window = workers + math.min(workers + 2, options.queue_limit)
    return {
      workers = workers,
      window = window,
      shares_lists = true,
      reads_files = not options.sandbox,
    }
  end,
}

---@param object any
---@param executor tidepool.Executor
---@return tidepool.View
local function view_of(object, executor)
  local view = views[object]
  if view and view.executor == executor then return view end
  if executor ~= POOL or not core.is_pool(object) then
    local message = "a %s's method takes the %s first: call it with a colon"
    core.raise_at_caller(message:format(executor.noun, executor.noun))
  end
  return { executor = POOL, target = object, settings = {} }
end

---@param executor tidepool.Executor
---@param name string
---@return function
local function submitter(executor, name)
  local submit = executor[name]
  return function(object, ...)
    local view = views[object]
    if not view or view.executor ~= executor then view = view_of(object, executor) end
    if view.has_key_function then
      core.raise_at_caller(
        ("option 'key' may be a function only for a map, not for %s"):format(name)
      )
    end
    return submit(view.target, view.request, ...)
  end
end

---@class tidepool.ViewClass
---@field methods table<string, function>
---@field metatable table
---@field new fun(target: any, settings: table): any
---@field view_of fun(object: any): tidepool.View

---@param executor tidepool.Executor
---@param type_name string
---@return tidepool.ViewClass
local function class_for(executor, type_name)
  local methods = {}
  local metatable = { __index = methods, __name = type_name, __metatable = type_name }

  local function new(target, settings)
    if settings.batch and settings.key ~= nil then
      core.raise_at_caller "options 'batch' and 'key' cannot go together: a batch is one task"
    end
    local object = setmetatable({}, metatable)
    views[object] = {
      executor = executor,
      target = target,
      settings = settings,
      request = executor.prepare(target, settings),
      has_key_function = type(settings.key) == "function",
    }
    return object
  end

  local with = executor.noun .. ":with"
  function methods.with(object, given)
    local view = view_of(object, executor)
    return new(view.target, core.import("options").check(with, given, view.settings, executor))
  end

  for _, name in ipairs { "submit", "after", "every", "when", "actor" } do
    methods[name] = executor[name] and submitter(executor, name)
  end

  for _, name in ipairs { "map", "imap" } do
    methods[name] = function(object, ...)
      return core.import("map")[name](view_of(object, executor), ...)
    end
  end

  function methods.reduce(object, ...)
    return core.import("reduce").reduce(view_of(object, executor), ...)
  end

  for name, lack in pairs(executor.lacks or {}) do
    methods[name] = function()
      core.refuse(executor.noun .. ":" .. name, "on a " .. executor.noun, lack[1], lack[2])
    end
  end

  return {
    methods = methods,
    metatable = metatable,
    new = new,
    view_of = function(object) return view_of(object, executor) end,
  }
end

local of_pool = class_for(POOL, "tidepool.view")

for name in
  ("configure options prestart stats tasks wait_idle shutdown shutdown_now join close"):gmatch "%S+"
do
  of_pool.methods[name] = function(object, ...)
    local pool = view_of(object, POOL).target
    return pool[name](pool, ...)
  end
end

function of_pool.metatable.__close(object, err) core.leave_scope(views[object].target, err) end

---@param pool tidepool.Pool
---@param settings tidepool.TaskOptions
---@return tidepool.Pool
local function rebuild(pool, settings) return pool:with(settings) end

function of_pool.metatable.__transfer(object)
  return rebuild, views[object].target, views[object].settings
end

-- A pool itself, which is made in C, calls its `with` and its maps through this table.
return setmetatable({ class_for = class_for }, { __index = of_pool.methods })
