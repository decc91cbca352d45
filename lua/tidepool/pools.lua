-- Making pools and changing their settings.
---@type tidepool.Core
local core = ...
local options = core.import "options"

local pools = {}

---@type tidepool.Options
local defaults = {}

---@param given? tidepool.Options
---@return tidepool.Options former
function pools.defaults(given)
  local former = options.check("tidepool.defaults", defaults)
  if given ~= nil then defaults = options.check("tidepool.defaults", given) end
  return former
end

---A default gives way where it would contradict what the pool asks for.
---@param asked tidepool.Options
---@return tidepool.Options
local function with_defaults(asked)
  local merged = options.check("tidepool.new", asked, defaults)
  if asked.sandbox and not asked.isolation and merged.isolation == "none" then
    merged.isolation = nil
  end
  if (merged.min_workers or 0) > (merged.max_workers or math.huge) then
    merged.min_workers = asked.min_workers or asked.max_workers or merged.min_workers
    merged.max_workers = asked.max_workers or asked.min_workers or merged.max_workers
  end
  return merged
end

---@param preset? tidepool.Options
---@param given? tidepool.Options
---@return tidepool.Pool
local function from_preset(preset, given)
  local checked = options.check("tidepool.new", given, preset)
  if next(defaults) then checked = with_defaults(checked) end
  return core.create(checked)
end

---@param given? tidepool.Options
---@return tidepool.Pool
function pools.new(given) return from_preset(nil, given) end

---@param given? tidepool.Options
---@return tidepool.Pool
function pools.single(given) return from_preset({ max_workers = 1 }, given) end

---@param size integer
---@param given? tidepool.Options
---@return tidepool.Pool
function pools.fixed(size, given)
  local whole = type(size) == "number" and math.tointeger(size)
  if not whole or whole < 1 then
    core.raise_at_caller(
      ("tidepool.fixed takes a number of workers, 1 or more (got %s)"):format(size)
    )
  end
  return from_preset({ min_workers = size, max_workers = size }, given)
end

---@param given? tidepool.Options
---@return tidepool.Pool
function pools.cached(given)
  local preset = { max_workers = math.huge, queue_limit = 0 }
  return from_preset(preset, given)
end

---@param pool tidepool.Pool
---@param given tidepool.Settings
function pools.configure(pool, given)
  if not core.is_pool(pool) then
    core.raise_at_caller "a pool's method takes the pool first: call it with a colon"
  end
  core.configure(pool, options.check("pool:configure", given))
end

return pools
