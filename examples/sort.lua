-- A recursive merge sort, on an array that all its tasks share.
--   tidepool examples/sort.lua [workers]
local tidepool = require "tidepool"

local pool <close> = tidepool.new { max_workers = tonumber(arg[1]) }

---Sorts a part of an array in place. A task waits for its subtask, and even one worker is enough.
---@param numbers tidepool.Array
---@param first integer
---@param last integer
local function sort(numbers, first, last)
  if last - first < 10000 then
    local list = numbers:read(first, last)
    table.sort(list)
    return numbers:write(first, list)
  end
  local middle = (first + last) // 2
  local future = pool:submit(sort, numbers, first, middle)
  sort(numbers, middle + 1, last)
  future:get()
  local left, right, merged = numbers:read(first, middle), numbers:read(middle + 1, last), {}
  local i, j = 1, 1
  for place = 1, #left + #right do
    if not right[j] or left[i] and left[i] <= right[j] then
      merged[place], i = left[i], i + 1
    else
      merged[place], j = right[j], j + 1
    end
  end
  numbers:write(first, merged)
end

local numbers = tidepool.array("i32", 100000)
for i = 1, #numbers do
  numbers[i] = i * 7919 % #numbers + 1
end
pool:submit(sort, numbers, 1, #numbers):get()
for place, number in ipairs(numbers) do
  assert(place == number)
end
print(("sorted %d numbers in %d tasks"):format(#numbers, pool:stats().completed))
