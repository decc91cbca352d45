-- One run of a reduce, in its task's state: calls `step` for each item of a part.
-- Only an inline run has the whole of `core`.
---@type { lines_of_part: function }
local core = ...

---Some items, by one of three descriptions. See parts.lua.
---@class tidepool.Part
---@field initial any
---@field items? any a list, from `first` to `last`
---@field step? integer a range, from `first` to `last`
---@field file? userdata the lines that begin from `first` up to `last`
---@field name? string of the file
---@field is_first? boolean of the file's parts
---@field first integer
---@field last integer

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

---@param step function
---@param part tidepool.Part
---@param note_position fun(position: integer) is told which item it was at, however the run ends
---@return { total: any, count: integer }
local function run(step, part, note_position)
  local total, count, checked = part.initial, 0, nil
  local _ <close> = setmetatable({}, { __close = function() note_position(count + 1) end })
  if total == nil then
    local plain = step
    step = function(so_far, item) return next_total("step", so_far, plain(so_far, item)) end
  end
  -- Three loops, since a call for each item would cost as much as a light step.
  if part.step then
    for item = part.first, part.last, part.step do
      local result, reason = step(total, item)
      if result ~= nil then
        total = result
      elseif reason ~= nil or total ~= checked then
        checked = check_in_place("step", total, reason)
      end
      count = count + 1
    end
  elseif part.file then
    for line in core.lines_of_part(part.file, part.name, part.first, part.last, part.is_first) do
      local result, reason = step(total, line)
      if result ~= nil then
        total = result
      elseif reason ~= nil or total ~= checked then
        checked = check_in_place("step", total, reason)
      end
      count = count + 1
    end
  else
    local items = part.items
    for place = part.first, part.last do
      local result, reason = step(total, items[place])
      if result ~= nil then
        total = result
      elseif reason ~= nil or total ~= checked then
        checked = check_in_place("step", total, reason)
      end
      count = count + 1
    end
  end
  return { total = total, count = count }
end

return { run = run, next_total = next_total }
