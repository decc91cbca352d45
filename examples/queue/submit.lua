-- Counts the primes up to a million on whichever machines serve the queue. `make demo-redis` runs it.
--   tidepool examples/queue/submit.lua URL
local primes = require "primes"
local redis = require "tidepool.redis"

local queue <close> = redis.connect(arg[1], { name = "primes", timeout = 60, retries = 2 })

local ranges, total = {}, 0
for part = 1, 100 do
  ranges[part] = { (part - 1) * 10000 + 1, part * 10000 }
end
for _, count in ipairs(queue:map(primes.count, ranges)) do
  total = total + count
end
print(("%d primes up to a million"):format(total))
