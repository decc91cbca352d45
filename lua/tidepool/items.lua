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
      core.complain(
        ("items must be a list or an iterator, but this table has the key '%s'"):format(key)
      )
    end
    keys = keys + 1
  end
  if keys ~= length then
    core.complain "items must be a list or an iterator, but this table has holes"
  end
  return length
end

---Returns a function that gives the item for each index in turn, and how many there are, if known.
---@param items any
---@param state any
---@param control any
---@return fun(index: integer): any
---@return integer?
return function(items, state, control)
  if items == ipairs_step then
    core.complain "pass the list itself: ipairs would give its indices"
  end
  if core.is_callable(items) then
    return function()
      control = items(state, control)
      return control
    end
  end
  if type(items) ~= "table" and not core.is_shared(items) then
    core.complain(("items must be a list or an iterator (got %s)"):format(type(items)))
  end
  if type(state) == "table" then
    core.complain "a map takes nothing after its list: options go in pool:with{...}"
  end
  local length = length_of_list(items)
  return function(index)
    if index <= length then return items[index] end
  end, length
end
