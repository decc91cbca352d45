-- Three stages joined by bounded channels. If one raises, <close> stops the others with its error.
local tidepool = require "tidepool"

local pool <close> = tidepool.fixed(3) -- a task that waits on a channel keeps its worker
local numbers, squares = tidepool.channel(16), tidepool.channel(16)

pool:submit(function()
  local output <close> = numbers
  for number = 1, 1000 do
    output:send(number)
  end
end)

pool:submit(function()
  local input <close> = numbers
  local output <close> = squares
  for number in input:each() do
    output:send(number * number)
  end
end)

local sum = pool:submit(function()
  local input <close>, total = squares, 0
  for square in input:each() do
    total = total + square
  end
  return total
end)

print("sum of squares: " .. sum:get())
