-- A recursive merge sort. A task waits for its subtask, and even one worker is enough.
--   tidepool examples/sort.lua [workers]
local tidepool = require "tidepool"

local pool <close> = tidepool.new { max_workers = tonumber(arg[1]) }

---@param list number[]
---@return number[]
local function sort(list)
  if #list <= 10000 then
    table.sort(list)
    return list
  end
  local middle = #list // 2
  local future = pool:submit(sort, table.move(list, 1, middle, 1, {}))
  local right = sort(table.move(list, middle + 1, #list, 1, {}))
  local left, i, j = future:get(), 1, 1
  for place = 1, #list do
    if not right[j] or left[i] and left[i] <= right[j] then
      list[place], i = left[i], i + 1
    else
      list[place], j = right[j], j + 1
    end
  end
  return list
end

local shuffled = {}
for i = 1, 100000 do
  shuffled[i] = i * 7919 % 100000 + 1
end
for place, number in ipairs(pool:submit(sort, shuffled):get()) do
  assert(place == number)
end
print(("sorted %d numbers in %d tasks"):format(#shuffled, pool:stats().completed))
