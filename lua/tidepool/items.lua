-- What a map runs over: a list, or an iterator as a generic `for` would call it.
---@type tidepool.Core
local core = ...

local ipairs_step = ipairs {}

---@param list table
---@return integer
local function length_of_list(list)
  local length, keys = #list, 0
  for key in pairs(list) do
    if math.type(key) ~= "integer" or key < 1 or key > length then
      core.raise_at_caller(
        ("items must be a list or an iterator, but this table has the key '%s'"):format(key)
      )
    end
    keys = keys + 1
  end
  if keys ~= length then
    core.raise_at_caller "items must be a list or an iterator, but this table has holes"
  end
  return length
end

---Lines of the script that have been warned about.
---@type table<string, boolean>
local warned = {}

---Checks the items, and returns the length of a list, or nil for an iterator.
---@param pool tidepool.Pool
---@param items any
---@param extra any what came after them
---@return integer?
return function(pool, items, extra)
  if items == ipairs_step then
    core.raise_at_caller "pass the list itself: ipairs would give its indices"
  end
  if core.is_callable(items) then return nil end
  if type(items) ~= "table" and not core.is_shared(items) then
    core.raise_at_caller(("items must be a list or an iterator (got %s)"):format(type(items)))
  end
  if type(extra) == "table" then
    core.raise_at_caller "a map takes nothing after its list: options go in pool:with{...}"
  end
  if extra ~= nil and not warned[core.caller()] then
    warned[core.caller()] = true
    local advice =
      "the function gets only the item, so let it use a local; options go in pool:with{...}"
    core.warn(pool, core.caller() .. "a map ignores what comes after its list: " .. advice)
  end
  return length_of_list(items)
end
