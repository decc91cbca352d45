-- The jobs. A queue carries only their names, so every worker has this module too.
local primes = {}

---@param range [integer, integer]
---@return integer
function primes.count(range)
  local count = 0
  for number = math.max(range[1], 2), range[2] do
    local divisor = 2
    while divisor * divisor <= number and number % divisor ~= 0 do
      divisor = divisor + 1
    end
    count = count + (divisor * divisor > number and 1 or 0)
  end
  return count
end

return primes
