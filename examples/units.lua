-- The jobs of frame_loop.c.
local units = {}

local CAMP = { 5, 4 }

---@param from integer
---@param to integer
---@return integer
local function towards(from, to) return from < to and 1 or from > to and -1 or 0 end

---@param unit { name: string, place: integer[], dreams: integer? }
---@return { step: integer[]? } plan without a step once the unit is in the camp
function units.plan(unit)
  -- A fault in a script, which the pool's timeout ends.
  while unit.name == "dreamer" do
    unit.dreams = (unit.dreams or 0) + 1
  end
  local step = { towards(unit.place[1], CAMP[1]), towards(unit.place[2], CAMP[2]) }
  return { step = (step[1] ~= 0 or step[2] ~= 0) and step or nil }
end

return units
