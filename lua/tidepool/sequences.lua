-- tidepool.range and tidepool.lines.
---@type tidepool.Core
local core = ...

local sequences = {}

---A range as a list. Its numbers are under keys that no script has.
local FIRST, LAST, STEP = {}, {}, {}
local Range = { __name = "tidepool.range", __metatable = "tidepool.range" }

---Differences are unsigned, as in a numeric `for`, so a range may span all integers.
---@param span integer
---@param step integer its size
---@return integer
local function whole_steps(span, step)
  if span >= 0 and step > 0 then return span // step end
  if step < 0 then return math.ult(span, step) and 0 or 1 end
  local quotient = ((span >> 1) // step) << 1
  return math.ult(span - quotient * step, step) and quotient or quotient + 1
end

---One less than its length, as an unsigned number. Nil if it is empty.
---@param range table
---@return integer?
local function steps_in(range)
  local first, last, step = range[FIRST], range[LAST], range[STEP]
  if step > 0 then return first <= last and whole_steps(last - first, step) or nil end
  return first >= last and whole_steps(first - last, -step) or nil
end

function Range:__len()
  local steps = steps_in(self) or -1
  if steps_in(self) and not math.ult(steps, math.maxinteger) then
    core.raise_at_caller "this range has more items than an integer can count"
  end
  return steps + 1
end

function Range:__index(index)
  local steps = math.type(index) == "integer" and index >= 1 and steps_in(self)
  if steps and not math.ult(steps, index - 1) then return self[FIRST] + (index - 1) * self[STEP] end
end

-- It keeps no state, so one range serves any number of loops.
function Range:__call(_, previous)
  if not previous then return self[1] end
  local step = self[STEP]
  local following = previous + step -- which may wrap around
  if step > 0 then
    if following > previous and following <= self[LAST] then return following end
  elseif following < previous and following >= self[LAST] then
    return following
  end
end

function Range:__transfer()
  local range = require("tidepool").range
  return range, self[FIRST], self[LAST], self[STEP]
end

function Range:__tostring()
  return ("tidepool.range: %d, %d, %d"):format(self[FIRST], self[LAST], self[STEP])
end

---@param value any
---@param what string
---@return integer
local function check_integer(value, what)
  local whole = type(value) == "number" and math.tointeger(value)
  if not whole then
    local shown = type(value) == "number" and value or type(value)
    core.raise_at_caller(("a range's %s must be a whole number (got %s)"):format(what, shown))
  end
  return whole --[[@as integer]]
end

---@param first integer
---@param last number
---@param step? integer
---@return table
function sequences.range(first, last, step)
  first, step =
    check_integer(first, "first value"), check_integer(step == nil and 1 or step, "step")
  if step == 0 then core.raise_at_caller "a range's step cannot be 0" end
  if math.type(last) == "float" and last == last then
    local rounded = math.tointeger(step > 0 and last // 1 or -(-last // 1))
    if not rounded and (last > 0) ~= (step > 0) then return sequences.range(1, 0) end
    last = rounded or last > 0 and math.maxinteger or math.mininteger
  end
  last = check_integer(last, "last value")
  return setmetatable({ [FIRST] = first, [LAST] = last, [STEP] = step }, Range)
end

---@param value any
---@return integer? first, integer? step nothing, unless it is a range
function sequences.range_parts(value)
  if type(value) == "table" then return rawget(value, FIRST), rawget(value, STEP) end
end

---@param file string|file*
---@param given? { skip: integer?, csv: boolean? }
---@return userdata, nil, nil, userdata
function sequences.lines(file, given)
  local options = given ~= nil and core.import("options").check("tidepool.lines", given) or {}
  local lines = core.open_lines(file, options.skip or 0, options.csv)
  return lines, nil, nil, lines
end

return sequences
