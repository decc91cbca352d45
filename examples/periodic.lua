-- Samples the system's load ten times a second, and stops after five samples.
local tidepool = require "tidepool"

local pool <close> = tidepool.new()
local samples = tidepool.channel()

local sampler = pool:every(0.1, function()
  local file <close> = assert(io.open "/proc/loadavg")
  samples:send(file:read "n")
end)

for number = 1, 5 do
  print(("sample %d: load %.2f"):format(number, samples:receive()))
end
sampler:cancel()
