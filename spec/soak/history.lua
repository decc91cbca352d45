-- `make soak`: two scripts submit all through a fault, and note which jobs were acknowledged. A fresh
-- connection must then find each of those, with the outcome that its submitter got. Takes a pattern
-- that chooses among the faults.
local deployments = require "deployments"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"

local BEFORE, AFTER, PATIENCE = 0.5, 2.5, 10 -- seconds

local function submit_until(stop, url, prefix)
  local queue <close>, futures, refused = redis.connect(url), {}, 0
  local history = { outcomes = {}, last_at = tidepool.now(), longest_pause = 0 }
  for number = 1, math.maxinteger do
    if select(2, stop:receive(0.002)) == "closed" then break end
    local id = prefix .. number
    local ok, future = pcall(function() return queue:with({ id = id }):submit("jobs.echo", id) end)
    assert(ok or future.kind == "unavailable", future)
    futures[id], refused = ok and future or nil, refused + (ok and 0 or 1)
    if ok then
      history.longest_pause = math.max(history.longest_pause, tidepool.now() - history.last_at)
      history.last_at = tidepool.now()
    end
  end
  local deadline = tidepool.now() + PATIENCE
  for id, future in pairs(futures) do
    history.outcomes[id] =
      tostring((select(2, future:result(math.max(deadline - tidepool.now(), 0)))))
  end
  history.refused = refused
  return history
end

local function after_cut_off(deployment)
  deployment.cut_off()
  tidepool.sleep(1)
  deployment.fail_over()
end

local function restart(deployment)
  deployment.primary():kill()
  deployment.primary():start()
end

local function hang_sentinel(deployment) deployment.servers[1].program:signal "STOP" end

local function call(name, ...)
  local arguments = { ... }
  return function(deployment) deployment[name](table.unpack(arguments)) end
end

local function stock() return deployments.single "--appendonly no" end

local FAULTS = {
  { "Sentinel, planned failover", deployments.sentinel, call "hand_over" },
  { "Sentinel, primary killed", deployments.sentinel, call "fail_over" },
  { "Sentinel, replica cut off", deployments.sentinel, after_cut_off },
  { "Sentinel hangs", deployments.sentinel, hang_sentinel },
  { "Cluster, planned failover", deployments.replicated_cluster, call "hand_over" },
  { "Cluster, takeover", deployments.replicated_cluster, call("hand_over", "TAKEOVER") },
  { "Cluster, the URL's node killed", deployments.replicated_cluster, call "fail_over" },
  { "Cluster, replica cut off", deployments.replicated_cluster, after_cut_off },
  { "one server killed", deployments.single, restart },
  { "a stock server killed", stock, restart, refuses_all = true },
}

local function run(fault)
  local deployment <close>, stop = fault[2](), tidepool.channel()
  local worker <close> =
    programs.start(("%s serve %s --allow jobs --lease 1"):format(arg[-1], deployment.url))
  local pool <close> = tidepool.new { max_workers = 2 }
  local submitters = {
    pool:submit(submit_until, stop, deployment.url, "a"),
    pool:submit(submit_until, stop, deployment.url, "b"),
  }
  tidepool.sleep(BEFORE)
  fault[3](deployment)
  tidepool.sleep(AFTER)
  local stopped_at = tidepool.now()
  stop:close()
  local histories = tidepool.all(submitters)
  local primary = deployment.primary()
  local fresh <close> = redis.connect("redis://127.0.0.1:" .. primary.port)
  local acknowledged, refused, lost, wrong, pause, has_resumed = 0, 0, 0, 0, 0, true
  local deadline = tidepool.now() + PATIENCE
  for _, history in ipairs(histories) do
    refused, pause = refused + history.refused, math.max(pause, history.longest_pause)
    has_resumed = has_resumed and stopped_at - history.last_at < 1
    for id, outcome in pairs(history.outcomes) do
      local future = fresh:future(id)
      acknowledged, lost = acknowledged + 1, lost + (future and 0 or 1)
      local is_right = outcome == id
        and future
        and select(2, future:result(math.max(deadline - tidepool.now(), 0))) == id
      if future and not is_right then
        wrong = wrong + 1
        print(("job %s is %s, and its submitter got: %s"):format(id, future:status(), outcome))
      end
    end
  end
  local is_sound = lost + wrong == 0 and (fault.refuses_all and acknowledged == 0 or has_resumed)
  local line =
    "%-31s %s: %4d acknowledged, %4d refused, %d lost, %d with no or another outcome; longest pause %.1f s"
  print(
    line:format(fault[1], is_sound and "ok" or "FAILED", acknowledged, refused, lost, wrong, pause)
  )
  if not is_sound then io.write(worker:output()) end
  return is_sound
end

local is_sound = true
for _, fault in ipairs(FAULTS) do
  if fault[1]:find(... or "") then is_sound = run(fault) and is_sound end
end
os.exit(is_sound)
