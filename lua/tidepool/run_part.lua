-- One run of a reduce, in its task's state: calls `step` for each item of a part.
-- Only an inline run has the whole of `core`. Each run loads this, so what is rare is in totals.lua.
---@type { lines_of_part: function, import: function }
local core = ...

---Some items, by one of three descriptions. See parts.lua.
---@class tidepool.Part
---@field initial any
---@field items? any a list, from `first` to `last`
---@field step? integer a range, from `first` to `last`
---@field file? userdata the lines that begin from `first` up to `last`
---@field name? string of the file
---@field is_aligned? boolean a line begins at `first`
---@field is_csv? boolean
---@field first integer
---@field last integer

---@param total any
---@param reason any
local function check(total, reason)
  if reason == nil and type(total) == "table" then return total end
  return core.import("totals").check_in_place("step", total, reason)
end

---@param step function
---@param part tidepool.Part
---@param note_position fun(position: integer) is told which item it was at, however the run ends
---@return { total: any, count: integer }
local function run(step, part, note_position)
  local total, count, checked = part.initial, 0, nil
  local _ <close> = setmetatable({}, { __close = function() note_position(count + 1) end })
  if total == nil then
    local plain, next_total = step, core.import("totals").next_total
    step = function(so_far, item) return next_total("step", so_far, plain(so_far, item)) end
  end
  -- Three loops, since a call for each item would cost as much as a light step.
  if part.step then
    for item = part.first, part.last, part.step do
      local result, reason = step(total, item)
      if result ~= nil then
        total = result
      elseif reason ~= nil or total ~= checked then
        checked = check(total, reason)
      end
      count = count + 1
    end
  elseif part.file then
    for line in
      core.lines_of_part(part.file, part.name, part.first, part.last, part.is_aligned, part.is_csv)
    do
      local result, reason = step(total, line)
      if result ~= nil then
        total = result
      elseif reason ~= nil or total ~= checked then
        checked = check(total, reason)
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
        checked = check(total, reason)
      end
      count = count + 1
    end
  end
  return { total = total, count = count }
end

return run
