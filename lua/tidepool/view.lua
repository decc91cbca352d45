-- pool:with: the same pool, with options for the tasks submitted through it.
---@type tidepool.Core
local core = ...

---@class tidepool.ViewFields
---@field pool tidepool.Pool
---@field settings tidepool.TaskOptions
---@field request? userdata
---@field open_batch? function in place of the core's
---@field is_inline boolean
---@field is_unusual boolean it is inline, or has a function for a key

---Kept out of the views themselves, which then have only a pool's methods.
---@type table<table, tidepool.ViewFields>
local fields = setmetatable({}, { __mode = "k" })

local methods = {}
local metatable = { __index = methods, __name = "tidepool.view", __metatable = "tidepool.view" }

---@param target tidepool.Pool a pool or a view
---@return tidepool.ViewFields
local function fields_of(target)
  local own = fields[target]
  if own then return own end
  core.check_pool(target)
  local is_inline = core.is_inline(target)
  return { pool = target, settings = {}, is_inline = is_inline, is_unusual = is_inline }
end

---@param target tidepool.Pool
---@param given tidepool.TaskOptions
---@return tidepool.Pool
function methods.with(target, given)
  local base = fields_of(target)
  local settings = core.import("options").check("pool:with", given, base.settings)
  local view = setmetatable({}, metatable)
  fields[view] = {
    pool = base.pool,
    settings = settings,
    request = core.request(base.pool, settings),
    is_inline = base.is_inline,
    is_unusual = base.is_inline or type(settings.key) == "function",
  }
  return view
end

for _, name in ipairs { "submit", "after", "every", "when" } do
  local submit = core[name]
  methods[name] = function(view, ...)
    local own = fields[view] or fields_of(view)
    if not own.is_unusual then return submit(own.pool, own.request, ...) end
    if type(own.settings.key) == "function" then
      core.raise_at_caller(
        ("option 'key' may be a function only for a map, not for %s"):format(name)
      )
    end
    return core.import("inline")[name](own.pool, own.request, ...)
  end
end

for _, name in ipairs { "map", "imap" } do
  methods[name] = function(target, ...) return core.import("map")[name](fields_of(target), ...) end
end

for name in
  ("configure options prestart stats wait_idle shutdown shutdown_now join close"):gmatch "%S+"
do
  methods[name] = function(view, ...)
    local pool = fields_of(view).pool
    return pool[name](pool, ...)
  end
end

---@param view tidepool.Pool
---@param err any
function metatable.__close(view, err) core.leave_scope(fields[view].pool, err) end

---@param pool tidepool.Pool
---@param settings tidepool.TaskOptions
---@return tidepool.Pool
local function rebuild(pool, settings) return pool:with(settings) end

---@param view tidepool.Pool
---@return function, tidepool.Pool, tidepool.TaskOptions
function metatable.__transfer(view) return rebuild, fields[view].pool, fields[view].settings end

return methods
