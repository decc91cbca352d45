-- `make soak`: tasks on worker processes that are killed, frozen and crashed at random.
local lfs = require "lfs"
local native = require "native"
local probe = require "probe"
local tidepool = require "tidepool"

local TASKS, ROUND, TASKS_PER_FAULT = math.tointeger((...)), 5000, 500
local KILL, CONTINUE, STOP = 9, 18, 19
local began = tidepool.now()

local function entries(folder)
  local names = {}
  for name in lfs.dir(folder) do
    names[#names + 1] = tonumber(name)
  end
  return names
end

-- Zombies too.
local function children()
  local ids = {}
  for _, thread in ipairs(entries "/proc/self/task") do
    local file <close> = io.open(("/proc/self/task/%d/children"):format(thread))
    for id in (file and file:read "a" or ""):gmatch "%d+" do
      ids[#ids + 1] = tonumber(id)
    end
  end
  return ids
end

local descriptors = #entries "/proc/self/fd"
local pool = tidepool.new { isolation = "process", max_workers = 3, keep_alive = 0.05 }
local hasty = pool:with { timeout = 0.001 }
local counts = { killed = 0, frozen = 0, crashed = 0, ["hung"] = 0, ["failed by a kill"] = 0 }
local frozen, runs = {}, tidepool.store()

local function count(what) counts[what] = counts[what] + 1 end

local function disturb()
  local ids = children()
  local id, signal = ids[math.random(#ids + 1)], math.random(2) == 1 and KILL or STOP
  if id and probe.signal(signal, id) then
    count(signal == KILL and "killed" or "frozen")
    frozen[id] = signal == STOP or nil
  end
end

local function release_frozen()
  for _, id in ipairs(children()) do
    if frozen[id] then
      local signal = math.random(2) == 1 and KILL or CONTINUE
      probe.signal(signal, id)
      counts.killed = counts.killed + (signal == KILL and 1 or 0)
    end
  end
  frozen = {}
end

local function attend(id) return runs:add(id) and id end

-- Returns a future, and the outcome that it has unless its worker is killed.
local function submit(id)
  local choice = math.random(200000)
  if choice == 1 then return hasty:submit(probe.signal, STOP), "timeout", count "hung" end
  if choice <= 100 then return pool:submit(native.crash, "segfault"), "crashed", count "crashed" end
  return pool:submit(choice % 4 == 0 and attend or math.abs, id), "ok"
end

local function round()
  local futures, expected = {}, {}
  for id = 1, ROUND do
    futures[id], expected[id] = submit(id)
  end
  for id, future in ipairs(futures) do
    if math.random(TASKS_PER_FAULT) == 1 then disturb() end
    while not future:wait(0.002) do
      release_frozen()
    end
    local ok, value = future:result()
    local outcome = ok and value == id and "ok" or not ok and value.kind
    if outcome ~= expected[id] then
      assert(outcome == "crashed" and value.message:find "SIGKILL", tostring(value))
      count "failed by a kill"
    end
  end
  release_frozen()
  for id, times in pairs(runs:snapshot()) do
    assert(times == 1, "a task ran twice")
    runs:set(id, nil)
  end
end

math.randomseed(1)
while pool:stats().submitted < TASKS do
  round()
end
pool:close()

local stats = pool:stats()
assert(stats.submitted == stats.completed + stats.failed and stats.stuck == 0)
assert(counts["failed by a kill"] <= counts.killed, "a task failed that was not running")
assert(counts.killed + counts.frozen + counts.crashed >= TASKS // 1000, "too few faults")
assert(#children() == 0, "a process is left")
assert(#entries "/proc/self/fd" == descriptors, "a descriptor is left")
for _, what in ipairs { "killed", "frozen", "crashed", "hung", "failed by a kill" } do
  io.write(counts[what], " ", what, "; ")
end
print(
  ("%d tasks, each with one outcome, in %.0f s"):format(stats.submitted, tidepool.now() - began)
)
