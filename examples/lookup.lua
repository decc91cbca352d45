-- Many tasks read one large table in place: here, the smallest prime factor of every number.
local tidepool = require "tidepool"

local LIMIT, smallest = 1000000, {}
for number = 1, LIMIT do
  smallest[number] = number
end
for factor = 1000, 2, -1 do
  for multiple = factor * factor, LIMIT, factor do
    smallest[multiple] = factor
  end
end

local factors = tidepool.share(smallest)

---@param number integer
---@return string
local function factorise(number)
  local found = {}
  while number > 1 do
    found[#found + 1], number = factors[number], number // factors[number]
  end
  return table.concat(found, " x ")
end

local pool <close> = tidepool.new()
print(table.concat(pool:map(factorise, { 360, 65535, 999983, 999999 }), "\n"))
