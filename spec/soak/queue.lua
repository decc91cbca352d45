-- `make soak`: jobs on a queue whose workers and server are killed, frozen and cut off at random.
local links = require "links"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"

local JOBS, CLIENTS, WORKERS, WINDOW, LEASE = math.tointeger((...)), 8, 3, 100, 0.5
local JOBS_PER_FAULT = math.min(1000, JOBS // 12)
local began = tidepool.now()

local server <close> =
  programs.redis("--appendonly yes --appendfsync always " .. links.server_flags)
local url, log, progress = server.url, server.folder .. "/runs", tidepool.store()
local workers = {}

local function start(worker)
  local command = "%s%s serve %s --allow jobs --max-workers 2 --lease %g"
  worker.program =
    programs.start(command:format(worker.link.prefix, arg[-1], worker.link.url, LEASE))
end

-- A worker that cannot reach the server as it starts gives up, and a service manager would do this.
local function restart_those_that_quit()
  for _, worker in ipairs(workers) do
    if worker.program:output():find "^tidepool: unavailable" then
      local _ <close> = worker.program
      start(worker)
    end
  end
end

-- A submit that was refused may have arrived all the same. With its id, it is safe to repeat.
local function submit(queue, number)
  local view = queue:with { id = number }
  while true do
    local ok, future = pcall(view.submit, view, "jobs.record", { log = log, number = number })
    if ok then return future end
    assert(future.kind == "unavailable", future)
    tidepool.sleep(0.05)
  end
end

local function settle(future, number)
  local ok, value = future:result(120)
  assert(ok and value == 3 * number or not ok and value.kind == "crashed", value)
  progress:add(ok and "done" or "crashed")
end

-- Or the other workers could finish every job while one is frozen.
local function keep_pace_with_faults(number)
  while number > ((progress:get "faults" or 0) + 2) * JOBS_PER_FAULT + WINDOW * CLIENTS do
    tidepool.sleep(0.01)
  end
end

local function client(first, connected)
  local queue <close>, futures = redis.connect(url), {}
  connected:send(true)
  for number = first, JOBS + WINDOW * CLIENTS, CLIENTS do
    keep_pace_with_faults(number)
    local oldest = number - WINDOW * CLIENTS
    if oldest > 0 then settle(futures[oldest], oldest) end
    futures[oldest], futures[number] = nil, number <= JOBS and submit(queue, number) or nil
  end
end

-- Shorter than a lease, longer than one, and now and then longer than a client waits for a reply.
local function pause() tidepool.sleep(math.random(20) == 1 and 6 or 3 * LEASE * math.random()) end

local faults = {
  {
    "workers killed",
    function(worker)
      local _ <close> = worker.program
      start(worker)
    end,
  },
  {
    "workers frozen",
    function(worker)
      worker.program:signal "STOP"
      pause()
      worker.program:signal "CONT"
    end,
  },
  {
    "workers cut off",
    function(worker)
      worker.link.cut()
      pause()
      worker.link.mend()
    end,
  },
  {
    "server kills",
    function()
      server:kill()
      server:start()
    end,
  },
  {
    "server freezes",
    function()
      server.program:signal "STOP"
      pause()
      server.program:signal "CONT"
    end,
  },
  {
    "times all were cut off",
    function()
      for _, action in ipairs { "cut", "mend" } do
        for _, worker in ipairs(workers) do
          worker.link[action]()
        end
        if action == "cut" then pause() end
      end
    end,
  },
}

for number = 1, WORKERS do
  workers[number] = { link = links.open(number, server) }
  start(workers[number])
end
local pool <close> = tidepool.fixed(CLIENTS)
local clients, connected = {}, tidepool.channel()
for first = 1, CLIENTS do
  clients[first] = pool:submit(client, first, connected)
  assert(connected:receive(60))
end

math.randomseed(1)
local counts, next_at, turn = {}, JOBS_PER_FAULT, 0
while not pool:wait_idle(0.01) do
  restart_those_that_quit()
  if (progress:get "done" or 0) >= next_at then
    turn, next_at = turn + 1, next_at + JOBS_PER_FAULT
    local name, inflict = table.unpack(faults[(turn - 1) % #faults + 1])
    counts[name] = (counts[name] or 0) + 1
    inflict(workers[math.random(WORKERS)])
    progress:add "faults"
  end
end
tidepool.all(clients)

local queue <close> = redis.connect(url)
programs.await(function() return queue:stats().active == 0 end, "the last reports")
local stats, crashed = queue:stats(), progress:get "crashed" or 0
assert(stats.completed == progress:get "done" and stats.failed == crashed, "an outcome is off")
assert(stats.completed + stats.failed == JOBS, "a job was lost, or ended twice")
assert(stats.queued + stats.scheduled + stats.cancelled == 0, "a job is left")

local runs, distinct, repeated = {}, 0, 0
for line in io.lines(log) do
  runs[line] = (runs[line] or 0) + 1
  distinct, repeated =
    distinct + (runs[line] == 1 and 1 or 0), repeated + (runs[line] == 2 and 1 or 0)
end
assert(distinct >= stats.completed, "a job is done that never ran")
for _, worker in ipairs(workers) do
  local _ <close> = worker.link.program
  local _ <close> = worker.program
end
for _, fault in ipairs(faults) do
  io.write(assert(counts[fault[1]], "too few faults"), " ", fault[1], "; ")
end
print(
  ("by %s. %d jobs, each with one outcome; %d ran more than once, and %d lost three workers; %.0f s"):format(
    links.kind,
    JOBS,
    repeated,
    crashed,
    tidepool.now() - began
  )
)
