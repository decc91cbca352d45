-- `make soak`: mixed tasks with failures, timeouts, cancels, keys, inputs, actors, batches and resizes, until the count is reached.
local lfs = require "lfs"
local tidepool = require "tidepool"

local TASKS, PATIENCE, ROUND = math.tointeger((...)), 60, 5000
local began, witness, counts = tidepool.now(), tidepool.channel(), tidepool.store()
local pool = tidepool.new { keep_alive = 0.001, on_error = function() counts:add "failed" end }
local hasty, stubborn = pool:with { timeout = 0.001 }, pool:with { retries = 1, priority = 1 }
local fussy = pool:with { retries = 5, retry_if = function(err) return err.value % 2 == 0 end }

local function entries(folder)
  local count = 0
  for _ in lfs.dir(folder) do
    count = count + 1
  end
  return count
end

local threads_at_rest = entries "/proc/self/task"

local function footprint()
  collectgarbage()
  collectgarbage()
  local deadline = tidepool.now() + PATIENCE
  repeat
    assert(tidepool.now() < deadline, "threads leak")
    tidepool.sleep(0.05)
  until entries "/proc/self/task" == threads_at_rest
  assert(counts:get "failed" == pool:stats().failed, "on_error missed a failure, or saw one twice")
  local status <close> = io.open "/proc/self/status"
  local resident = tonumber(status:read("a"):match "VmRSS:%s*(%d+)")
  return {
    resident = resident,
    threads = entries "/proc/self/task",
    descriptors = entries "/proc/self/fd",
  }
end

local function attend(id)
  witness:send(id)
  return id
end

local function attend_and_fail(id) error(attend(id)) end

local function litter(id)
  local _ = { io.open "/dev/null", ("x"):rep(id % 5000) }
  return pool:submit(attend, id):get()
end

local function attend_in_turn(key, id)
  assert((counts:get(key) or 0) < id, "a key's order was broken")
  counts:set(key, id)
  return attend(id)
end

local function new_attendant()
  local latest = 0
  local function attend_next(_, id)
    assert(id > latest, "an actor's order was broken")
    latest = id
    return attend(id)
  end
  return { attend = attend_next }
end

local attendants -- of the present round, and left to the collector after it

local function spin()
  repeat
  until false
end

-- Returns a future, the outcome that it must have, and how often it must have run.
local function submit(id, previous, previous_outcome)
  local choice = math.random(1000)
  if choice == 1 then return hasty:submit(spin), "timeout", 0 end
  if choice <= 20 then return pool:submit(litter, id), "ok", 1 end
  if choice <= 40 then return stubborn:submit(attend_and_fail, id), "error", 2 end
  if choice <= 60 then return pool:after(math.random() / 1000, attend, id), "ok", 1 end
  if choice <= 90 then return pool:submit(attend_and_fail, id), "error", 1 end
  if choice > 998 then return fussy:submit(attend_and_fail, id), "error", id % 2 == 0 and 6 or 1 end
  if choice > 850 and choice <= 900 then
    return attendants[id % 4 + 1]:call("attend", id), "ok", 1
  end
  if choice > 950 then
    return pool:with({ key = id % 5 }):submit(attend_in_turn, id % 5, id), "ok", 1
  end
  if choice > 900 and previous then
    local future = pool:when({ previous }, function() return attend(id) end)
    return future, previous_outcome, previous_outcome == "ok" and 1 or 0
  end
  local future = pool:submit(attend, id)
  if choice <= 120 and future:cancel() then return future, "cancelled" end
  return future, "ok", 1
end

local function round()
  local futures, outcomes, expected, runs = {}, {}, {}, {}
  attendants = pool:map(function() return pool:actor(new_attendant) end, tidepool.range(1, 4))
  for id = 1, ROUND do
    futures[id], outcomes[id], expected[id] = submit(id, futures[id - 1], outcomes[id - 1])
    if id % 1000 == 0 then
      pool:configure {
        max_workers = math.random(8),
        rate = math.random(20) == 1 and 1e5 or math.huge,
        growth = ({ "idle_first", "spawn_first" })[math.random(2)],
      }
    end
  end
  for id, future in ipairs(futures) do
    local ok, value = future:result(PATIENCE)
    assert(
      outcomes[id] == (ok and value == id and "ok" or not ok and value.kind),
      "a wrong outcome"
    )
  end
  attendants[1]:close()
  attendants = nil
  pool:with({ batch = true }):map(attend, tidepool.range(ROUND + 1, ROUND + 200))
  for id = ROUND + 1, ROUND + 200 do
    expected[id] = 1
  end
  for key = 0, 4 do
    counts:set(key, nil)
  end
  while #witness > 0 do
    local id = witness:receive()
    runs[id] = (runs[id] or 0) + 1
  end
  for id = 1, ROUND + 200 do
    local count = runs[id] or 0
    assert(count == expected[id] or not expected[id] and count <= 1, "a task was lost or ran twice")
  end
end

math.randomseed(1)
local first
for tenth = 1, 10 do
  while pool:stats().submitted < TASKS * tenth // 10 do
    round()
  end
  local stats, now = pool:stats(), footprint()
  first = first or now
  print(
    ("%9d tasks  %6d KiB  %d threads  %d descriptors"):format(
      stats.submitted,
      now.resident,
      now.threads - 2,
      now.descriptors - 2
    )
  )
  assert(
    stats.submitted == stats.completed + stats.failed + stats.cancelled,
    "the counters do not add up"
  )
  assert(
    now.threads == first.threads and now.descriptors == first.descriptors,
    "threads or descriptors leak"
  )
  assert(now.resident < first.resident + 10e3, "memory grows")
end
print(("none lost or run twice in %.0f s"):format(tidepool.now() - began))
