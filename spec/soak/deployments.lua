-- `make soak`: keys, priorities, `when`, `every` and a rate, under failovers, slot moves, rolling
-- deploys and kills.
local deployments = require "deployments"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"

local ROUNDS, JOBS, KEYS, PERIOD = math.tointeger((...)), 200, 7, 0.1

local function insist(fn, ...)
  while true do
    local ok, result = pcall(fn, ...)
    if ok then return result end
    assert(result.kind == "unavailable", result)
    tidepool.sleep(0.05)
  end
end

-- A job may run again, but never begins before the one ahead of it with its key has ended.
local function check_order(log)
  local has_ended, count = {}, 0
  for line in io.lines(log) do
    local edge, number = line:match "(%a+) (%d+)"
    number = tonumber(number)
    assert(number <= KEYS or has_ended[number - KEYS], "a key's jobs overlapped or changed order")
    count = count + (edge == "ends" and 1 or 0)
    has_ended[number] = has_ended[number] or edge == "ends"
  end
  assert(#has_ended == ROUNDS * JOBS, "a job never ran")
  return count - #has_ended
end

local function check_nothing_is_left(deployment, queue)
  for _, status in ipairs { "done", "failed", "cancelled" } do
    insist(queue.purge, queue, status)
  end
  local own = " ready counts workers settings taken "
  for _, key in ipairs(deployment.primary():call("KEYS", "tidepool:*")) do
    assert(own:find(" " .. key:match "}:(.*)" .. " ", 1, true), key .. " is left")
  end
end

local function soak(kind, disturb)
  local deployment <close> = deployments[kind]()
  local queue <close>, began = redis.connect(deployment.url), tidepool.now()
  local log, ticks =
    deployment.servers[1].folder .. "/runs", deployment.servers[1].folder .. "/ticks"
  local command = ("%s serve %s --allow jobs --max-workers 2 --lease 1"):format(
    arg[-1],
    deployment.url
  )
  local workers = { programs.start(command), programs.start(command) }
  queue:configure { rate = 400 }
  local ticking = queue:with({ id = "tick" }):every(PERIOD, "jobs.mark", ticks)
  for round = 1, ROUNDS do
    local futures = {}
    for number = (round - 1) * JOBS + 1, round * JOBS do
      local view = queue:with { id = number, key = number % KEYS, priority = number % 3 }
      futures[#futures + 1] = insist(view.submit, view, "jobs.record_span", log, number)
    end
    local view = queue:with { id = "round " .. round }
    local last = insist(view.when, view, futures, "jobs.count")
    disturb(deployment)
    insist(queue.stats, queue) -- a worker that cannot reach the server as it starts gives up
    local leaving <close> = workers[round % 2 + 1]
    workers[round % 2 + 1] = programs.start(command)
    leaving:signal(round % 3 == 0 and "KILL" or "TERM")
    leaving:wait()
    assert(last:get(120) == JOBS)
  end
  assert(insist(ticking.cancel, ticking) and queue:wait_idle(60))
  local stats, seconds = queue:stats(), tidepool.now() - began
  assert(stats.completed == ROUNDS * (JOBS + 1) and stats.failed == 0, "an outcome is off")
  local runs = require("jobs").runs(ticks)
  assert(runs > 0 and runs <= seconds / PERIOD + ROUNDS, "periods ran twice")
  local repeated = check_order(log)
  check_nothing_is_left(deployment, queue)
  for _, worker in ipairs(workers) do
    local _ <close> = worker
  end
  local summary = "%s: %d rounds of %d jobs, each with one outcome; %d ran again; %.0f s"
  print(summary:format(kind, ROUNDS, JOBS, repeated, seconds))
end

soak("cluster", function(deployment) deployment.move_slot() end)
soak("sentinel", function(deployment)
  deployment.await_replica()
  deployment.fail_over()
end)
