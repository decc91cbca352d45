local deployments = require "deployments"
local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"

local function serve(url)
  local command = "env %s%s serve %s --allow jobs --max-workers 2"
  return programs.start(command:format(helpers.with_fixtures, helpers.host, url))
end

-- A submit that was refused may have arrived all the same. With its id, it is safe to repeat.
local function submit(queue, id, ...)
  local view, ok, future = queue:with { id = id, key = id % 3 }, false, nil
  local arguments = table.pack(...)
  helpers.eventually(function()
    ok, future = pcall(view.submit, view, table.unpack(arguments, 1, arguments.n))
    return ok or assert(future.kind == "unavailable", future) and false
  end)
  return future
end

describe("a queue under Sentinel #needs_own_executor", function()
  it("follows the primary when that is killed", function()
    local deployment <close> = deployments.sentinel()
    local queue <close> = redis.connect(deployment.url)
    local _ <close> = serve(deployment.url)
    assert.equal(1, submit(queue, 1, jobs.echo, 1):get(60))
    queue:configure { paused = true }
    local waiting = submit(queue, 2, jobs.echo, 2)
    deployment.fail_over()
    local later = submit(queue, 3, jobs.echo, 3)
    queue:configure { paused = false }
    assert.same({ 2, 3 }, { waiting:get(60), later:get(60) })
    helpers.has_counts(queue, { completed = 3, failed = 0, queued = 0 })
  end)

  it("loses nothing in a planned failover", function()
    local deployment <close> = deployments.sentinel()
    local queue <close> = redis.connect(deployment.url)
    for id = 1, 20 do
      submit(queue, id, jobs.echo, id)
      if id == 5 then deployment.hand_over() end
    end
    assert.equal(20, #deployment.primary():call("KEYS", "*:job:*"))
  end)

  it("refuses jobs while a replica that could take over is cut off", function()
    local deployment <close> = deployments.sentinel()
    local queue <close> = redis.connect(deployment.url)
    queue:submit(jobs.echo)
    deployment.cut_off()
    helpers.refuses("could take over", queue.submit, queue, jobs.echo)
  end)

  it("logs in to Sentinels that have a password of their own", function()
    local deployment <close> = deployments.sentinel 'requirepass "a&b"\n'
    helpers.refuses("sentinel_password", redis.connect, deployment.url)
    helpers.refuses("was refused", redis.connect, deployment.url .. "?sentinel_password=x")
    local queue <close> = redis.connect(deployment.url .. "?sentinel_password=a%26b")
    assert.equal(0, queue:stats().queued)
    deployment.primary():kill()
    helpers.refuses("its primary, 127.0.0.1:", queue.stats, queue)
  end)

  it("names a primary that no Sentinel knows, and not the password", function()
    local deployment <close> = deployments.sentinel()
    local url = deployment.url:gsub("/main", "/other"):gsub("://", "://:secret@")
    local err = tostring(helpers.raised(redis.connect, url))
    helpers.contains(err, "other")
    assert.is_nil(err:find "secret")
  end)
end)

describe("a queue on a Cluster #needs_own_executor", function()
  it("is reached through any node of its URL, and listed by `status`", function()
    local deployment <close> = deployments.cluster()
    local url = deployment.url:gsub("://", "://127.0.0.1:1,")
    local queue <close> = redis.connect(url, { name = "far" })
    queue:submit(jobs.echo)
    helpers.contains(helpers.shell(helpers.host .. " status " .. url).out, "queue 'far'")
  end)

  it("runs each job once, in its key's order, while its slot moves", function()
    local deployment <close> = deployments.cluster()
    local queue <close>, futures = redis.connect(deployment.url), {}
    local _ <close> = serve(deployment.url)
    local log = deployment.servers[1].folder .. "/runs"
    for number = 1, 600 do
      futures[number] = submit(queue, number, jobs.record, { log = log, number = number })
      if number % 200 == 100 then deployment.move_slot() end
    end
    assert.equal(1800, tidepool.all(futures, 60)[600])
    local last, count = {}, 0
    for line in io.lines(log) do
      local number = tonumber(line)
      assert.is_true(number > (last[number % 3] or 0))
      last[number % 3], count = number, count + 1
    end
    assert.equal(600, count)
  end)
end)

describe("a deploy #needs_own_executor", function()
  it("leaves a job to the workers that can run it, and fails it if none can", function()
    local site <close>, queue = open_site()
    site:serve()
    assert.equal("rejected", helpers.failure(queue:submit("math.abs", -1)).kind)
    site:serve "--allow math"
    helpers.eventually(function() return queue:stats().workers == 2 end)
    assert.equal(100, queue:map("math.abs", tidepool.range(-1, -100, -1))[100])
  end)

  it("loses no job to a worker whose module is broken", function()
    local site <close>, queue, server = open_site()
    helpers.write(server.folder .. "/jobs.lua", 'require "a dependency that is missing"')
    local command = "env LUA_PATH=%s/?.lua %s serve %s --allow jobs"
    local _ <close> =
      require("programs").start(command:format(server.folder, helpers.host, server.url))
    helpers.contains(helpers.failure(queue:submit(jobs.echo)), "dependency that is missing")
    site:serve()
    helpers.eventually(function() return queue:stats().workers == 2 end)
    assert.equal(50, queue:map(jobs.echo, tidepool.range(1, 50))[50])
  end)

  it("lets a job with retries wait for a worker that can run it", function()
    local site <close>, queue, server = open_site()
    site:serve()
    local future = queue
      :with({ id = "new", retries = 1000, retry_delay = 0.01, max_retry_delay = 0.1 })
      :submit("math.abs", -1)
    helpers.eventually(
      function() return server:call("HGET", "tidepool:{default}:job:new", "retries_used") end
    )
    site:serve "--allow math"
    assert.equal(1, future:get(60))
  end)

  it("goes on after its server has been a replica", function()
    local site <close>, queue, server = open_site()
    site:serve()
    assert.equal(1, queue:submit(jobs.echo, 1):get(60))
    server:call("REPLICAOF", "127.0.0.1", 0)
    assert.equal("unavailable", helpers.raised(queue.submit, queue, jobs.echo).kind)
    server:call("REPLICAOF", "NO", "ONE")
    assert.equal(2, submit(queue, 2, jobs.echo, 2):get(60))
  end)

  it("fails only the job that kills workers on threads", function()
    local site <close>, queue = open_site()
    local gate = site:gate()
    local neighbour, killer =
      queue:submit(jobs.hold, gate.path), queue:submit(jobs.crash_at, gate.path)
    local flags = "--isolation state --max-workers 2 --lease 0.5"
    site:serve(flags):wait()
    gate.open()
    site:serve(flags):wait()
    site:serve(flags):wait()
    site:serve(flags)
    assert.same({ "crashed", 2 }, { helpers.failure(killer).kind, neighbour:get(60) })
  end)

  it("keeps the place of a job that is handed back", function()
    local site <close>, queue, server = open_site()
    local gate, log = site:gate(), server.folder .. "/runs"
    queue:submit(jobs.hold, gate.path)
    local worker = site:serve "--max-workers 1 --grace 0"
    gate.await_runs(1)
    local later = queue:submit(jobs.mark, log)
    worker:signal "TERM"
    worker:wait()
    site:serve "--max-workers 1"
    gate.await_runs(2)
    assert.equal(0, jobs.runs(log))
    gate.open()
    assert.equal(1, later:get(60))
  end)
end)

describe("a queue's server #needs_own_executor", function()
  it("that closes idle connections keeps no job from being recovered", function()
    local site <close>, queue = open_site "--timeout 1"
    local gate = site:gate()
    local future, dying = queue:submit(jobs.hold, gate.path), site:serve "--lease 3"
    gate.await_runs(1)
    local survivor = site:serve "--lease 3"
    dying:kill()
    gate.open()
    assert.equal(2, future:get(60))
    assert.not_matches("unavailable", survivor:output())
  end)

  it("keeps the jobs of a script that is told to end inside `all`", function()
    local _ <close>, queue, server = open_site()
    local script = [[
      local queue = require("tidepool.redis").connect(arg[1])
      local future = queue:with({ id = "kept" }):submit("jobs.echo")
      tidepool.new { isolation = "state" }:after(0.1, function() require("probe").signal(15) end)
      tidepool.all { future }
    ]]
    assert.equal(143, helpers.script(script, nil, server.url).status)
    assert.equal("queued", queue:future("kept"):status())
  end)
end)
