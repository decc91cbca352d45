-- Making pools and changing their settings.
---@type tidepool.Core
local core = ...
local options = core.import "options"

local pools = {}

---@param given? tidepool.Options
---@return tidepool.Pool
function pools.new(given) return core.create(options.check("tidepool.new", given)) end

---@param preset tidepool.Options
---@param given? tidepool.Options
---@return tidepool.Pool
local function from_preset(preset, given)
  return core.create(options.check("tidepool.new", given, preset))
end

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
  core.check_pool(pool)
  core.configure(pool, options.check("pool:configure", given))
end

return pools
