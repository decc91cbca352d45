-- Redis queues. Each case starts a server of its own, and gives seconds for one job unless it says otherwise.
package.path = "spec/fixtures/?.lua;" .. package.path
local measure = require "measure"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"
local work = require "work"
local now = tidepool.now

local has_replica = os.getenv "REPLICA"
local deployment <close> = require("deployments").single()
local server = deployment.primary()
local _ <close> = has_replica
  and programs.redis("--appendonly yes --replicaof 127.0.0.1 " .. server.port)
programs.await(
  function() return not has_replica or server:call("INFO"):find "state=online" end,
  "the replica"
)
local queue <close> = redis.connect(server.url)
local workers = {}
local _ <close> = setmetatable({}, {
  __close = function()
    for _, worker in ipairs(workers) do
      local _ <close> = worker
    end
  end,
})

local function serve(count, flags)
  for i = 1, count do
    workers[i] = programs.start(("%s serve %s --allow work %s"):format(arg[-1], server.url, flags))
  end
  programs.await(function() return queue:stats().workers == count end, "the workers")
end

local function timed_map(count, job, batch)
  local items = {}
  for i = 1, count do
    items[i] = i
  end
  local began = now()
  assert(queue:with({ batch = batch == "batch" }):map(job, items)[count] == count)
  return (now() - began) / count
end

local cases = {}

function cases.map(count, isolation, batch)
  serve(2, "--max-workers 1 --isolation " .. isolation)
  return timed_map(count, work.identity, batch)
end

function cases.round_trip(count, isolation)
  serve(2, "--max-workers 1 --isolation " .. isolation)
  local began = now()
  for i = 1, count do
    assert(queue:submit(work.identity, i):get() == i)
  end
  return (now() - began) / count
end

function cases.submit(count)
  local began = now()
  for i = 1, count do
    queue:submit(work.identity, i)
  end
  return (now() - began) / count
end

-- Milliseconds by which the latest of twenty delays is late.
function cases.late(behind)
  serve(2, "--max-workers 1 --allow tidepool")
  queue:submit(work.identity):get()
  queue:configure { rate = behind == "rate" and 1000 or math.huge }
  for _ = 1, behind == "backlog" and 1000 or 0 do
    queue:with({ priority = -1 }):submit(work.nap)
  end
  local latest = 0
  for _ = 1, 20 do
    local due = now() + 0.1
    latest = math.max(latest, queue:after(0.1, "tidepool.now"):get() - due)
  end
  return latest * 1000
end

function cases.sleeping(processes)
  serve(processes, "--max-workers 1")
  timed_map(4 * processes, work.nap)
  return timed_map(200 * processes, work.nap)
end

local OPTIONS = {
  plain = function() return {} end,
  priorities = function(number) return { priority = number % 10 } end,
  keys = function(number) return { key = number % 1000 } end,
  one_key = function() return { key = 1 } end,
}

local function submit_all(count, order)
  for first = 1, count, 10000 do
    local submitter <close> = redis.connect(server.url)
    for i = first, math.min(first + 9999, count) do
      submitter:with(OPTIONS[order](i)):submit(work.identity, i)
    end
  end
end

local function server_time() return server:figure "used_cpu_user" + server:figure "used_cpu_sys" end

-- Every job is queued before a worker starts.
function cases.backlog(count, order, clock)
  local read = clock == "server" and server_time or now
  local began = read()
  submit_all(count, order or "plain")
  serve(2, "--max-workers 1")
  while queue:stats().completed < count do
    tidepool.sleep(0.05)
  end
  return (read() - began) / count
end

-- Milliseconds of the server's longest call, in a fan-out, a fan-in and a purge.
function cases.longest_call(count)
  server:call("CONFIG", "SET", "slowlog-log-slower-than", 1000, "slowlog-max-len", 100000)
  local source, futures = queue:submit(work.identity, 1), {}
  for i = 1, count do
    futures[i] = queue:when({ source }, work.identity)
  end
  local last = queue:when(futures, "math.max")
  serve(2, "--max-workers 1 --allow math")
  assert(last:get() == 1 and queue:purge "done" == count + 2)
  local longest = 0
  for _, call in ipairs(server:call("SLOWLOG", "GET", -1)) do
    longest = math.max(longest, call[3])
  end
  return longest / 1000
end

-- Per cent.
function cases.rate_error(rate)
  serve(4, "--max-workers 1")
  timed_map(20, work.identity)
  queue:configure { rate = rate }
  return math.abs(1 / timed_map(5 * rate, work.identity) / rate - 1) * 100
end

-- Seconds from the promotion to the first job's result.
local function resumes(url, disturb)
  local followed <close> = redis.connect(url)
  workers[1] = programs.start(("%s serve %s --allow work"):format(arg[-1], url))
  followed:submit(work.identity, 1):get()
  disturb()
  local began = now()
  repeat
  until pcall(function() followed:submit(work.identity, 1):get() end)
  return now() - began
end

function cases.failover(how)
  local watched <close> = require("deployments").sentinel()
  return resumes(watched.url, watched[how])
end

-- The name is a link to a socket. The old primary follows a server that is not there.
function cases.moved_name()
  local successor <close> = programs.redis("--appendonly yes --replicaof 127.0.0.1 " .. server.port)
  programs.await(function() return server:call("INFO"):find "state=online" end, "the replica")
  local name = server.folder .. "/name"
  os.execute(("ln -s %s %s"):format(server.path, name))
  return resumes("unix://" .. name, function()
    successor:call("REPLICAOF", "NO", "ONE")
    os.execute(("ln -sf %s %s"):format(successor.path, name))
    server:call("REPLICAOF", "127.0.0.1", 1)
  end)
end

-- KiB
function cases.imap_peak(count)
  serve(2, "--max-workers 1")
  local last = 0
  for _, _, value in queue:imap(work.identity, work.counter(count)) do
    last = value
  end
  assert(last == count)
  return measure.memory "VmHWM"
end

-- Commands a second, with those inside scripts.
function cases.idle(seconds)
  serve(1, "")
  local before = server:figure "total_commands_processed"
  tidepool.sleep(seconds)
  return (server:figure "total_commands_processed" - before - 1) / seconds
end

-- Microseconds of the server's processor time.
function cases.server_time(count)
  serve(2, "--max-workers 1")
  local before = server_time()
  timed_map(count, work.identity)
  return (server_time() - before) / count * 1e6
end

function cases.bullmq(case, count)
  local command = "node spec/bench/bullmq.js %s %s %d"
  return measure.once(command:format(server.path, case, count))
end

measure.main(cases, ...)
