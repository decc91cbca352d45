-- Every run of a reduce starts from `initial`. Unless that is neutral, the total would depend on the
-- number of runs.
---@type tidepool.Core
local core = ...

---Copies have other functions and userdata, and other tables as keys, so those count as the same.
---@param before any
---@param after any
---@param seen table<table, true>
---@return string? path
---@return any before, any after what they have there
local function find_difference(before, after, seen)
  local kind = type(before)
  if before == after or after ~= after then return nil end
  if kind ~= type(after) or kind == "number" or kind == "string" or kind == "boolean" then
    return "", before, after
  end
  if kind ~= "table" or seen[before] then return nil end
  seen[before] = true
  for _, keys in ipairs { before, after } do
    for key in next, keys do
      local is_scalar = type(key) == "string" or type(key) == "number" or type(key) == "boolean"
      local path, old, new
      if is_scalar then
        path, old, new = find_difference(rawget(before, key), rawget(after, key), seen)
      end
      if path then
        return (type(key) == "string" and ".%s%s" or "[%s]%s"):format(key, path), old, new
      end
    end
  end
end

---@param value any
---@return string
local function show(value)
  if type(value) == "string" then return ("%q"):format(value:sub(1, 40)) end
  return type(value) == "table" and "a table" or tostring(value)
end

---@param initial any
---@param merge fun(total: any, more: any): any gives the new total, or raises
return function(initial, merge)
  local ok, merged = pcall(merge, core.copy(initial), core.copy(initial))
  if not ok and core.is_interruption(merged) then error(merged, 0) end
  if not ok then return end
  local path, before, after = find_difference(core.copy(initial), merged, {})
  if not path then return end
  local message = "every run of a reduce starts from its initial value, so that must be neutral, "
    .. "but merge(initial, initial) changes initial%s from %s to %s: start from a value that it "
    .. "leaves alone, such as 0 for a sum, and merge yours into the result"
  core.raise_at_caller(message:format(path, show(before), show(after)))
end
