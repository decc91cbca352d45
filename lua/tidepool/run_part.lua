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

---@param step function
---@param part tidepool.Part
---@param note_position fun(position: integer) is told which item it was at, however the run ends
---@return { total: any, count: integer }
return function(step, part, note_position)
  local total, count = part.initial, 0
  local _ <close> = setmetatable({}, { __close = function() note_position(count + 1) end })
  -- Three loops, since a call for each item would cost as much as a light step.
  if part.step then
    for item = part.first, part.last, part.step do
      local result, reason = step(total, item)
      if result ~= nil then
        total = result
      elseif reason ~= nil then
        error(reason, 0)
      end
      count = count + 1
    end
  elseif part.file then
    for line in core.lines_of_part(part.file, part.name, part.first, part.last, part.is_first) do
      local result, reason = step(total, line)
      if result ~= nil then
        total = result
      elseif reason ~= nil then
        error(reason, 0)
      end
      count = count + 1
    end
  else
    local items = part.items
    for place = part.first, part.last do
      local result, reason = step(total, items[place])
      if result ~= nil then
        total = result
      elseif reason ~= nil then
        error(reason, 0)
      end
      count = count + 1
    end
  end
  return { total = total, count = count }
end
