-- What it means when a step or a merge of a reduce returns no total.

local FORGOT = "a %s of reduce must return the total, which is %s: "
  .. "only a table or a userdata can be changed in place"

---For a step or a merge that has given no new total.
---@param role string
---@param total any
---@param reason any
---@return any total
local function check_in_place(role, total, reason)
  if reason ~= nil then error(reason, 0) end
  if type(total) ~= "table" and type(total) ~= "userdata" then
    error(FORGOT:format(role, total == nil and "nil" or "a " .. type(total)), 0)
  end
  return total
end

---A total of nil may be returned, but not forgotten.
---@param role string
---@param total any
---@param ... any what a step or a merge gave for it
---@return any total
local function next_total(role, total, ...)
  local result, reason = ...
  if result ~= nil or total == nil and reason == nil and select("#", ...) > 0 then return result end
  return check_in_place(role, total, reason)
end

return { check_in_place = check_in_place, next_total = next_total }
