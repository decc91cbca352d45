local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local tidepool = require "tidepool"
local contains, eventually, failure = helpers.contains, helpers.eventually, helpers.failure

describe("a queue's job #needs_own_executor", function()
  it("runs once on a live worker, however long it computes", function()
    local site <close>, queue, server = open_site()
    local gate = site:gate()
    local future = queue:submit(jobs.hold, gate.path)
    site:serve "--lease 2 --max-workers 1"
    gate.await_runs(1)
    site:serve "--lease 2"
    local function lease_end()
      return tonumber(server:call("ZRANGE", "tidepool:{default}:workers", 0, 0, "WITHSCORES")[2])
    end
    local first = lease_end()
    eventually(function() return lease_end() > first + 3500 end)
    gate.open()
    assert.same({ 1, 1 }, { future:get(60), gate.runs() })
  end)

  it("runs again when its worker dies, and fails at the third loss", function()
    local site <close>, queue = open_site()
    local gate = site:gate()
    local future = queue:submit(jobs.hold, gate.path)
    for run = 1, 3 do
      local worker = site:serve "--lease 0.3"
      gate.await_runs(run)
      worker:kill()
    end
    site:serve "--lease 0.3"
    contains(failure(future), "crashed: the job has lost its worker three times")
    gate.open()
    assert.equal(4, queue:retry(future:id()):get(60))
  end)

  -- As after a failover, which may keep a job's delivery and lose its outcome.
  it("that the server counts as delivered runs once its worker has connected again", function()
    local site <close>, queue, server = open_site()
    local gate = site:gate()
    local first = queue:submit(jobs.hold, gate.path)
    site:serve "--max-workers 1"
    gate.await_runs(1)
    local second = queue:submit(jobs.echo, "ran")
    local worker = server:call("ZRANGE", "tidepool:{default}:workers", 0, 0)[1]
    server:call(
      "XREADGROUP",
      "GROUP",
      "workers",
      worker,
      "STREAMS",
      "tidepool:{default}:ready",
      ">"
    )
    server:call("CLIENT", "KILL", "TYPE", "normal")
    gate.open()
    assert.same({ 1, "ran" }, { first:get(60), second:get(20) })
  end)

  it("is stopped on a worker that has lost it, and ends once", function()
    local site <close>, queue = open_site()
    local gate = site:gate()
    local future = queue:submit(jobs.hold, gate.path)
    local frozen = site:serve "--lease 0.3 --isolation state --max-workers 1"
    gate.await_runs(1)
    frozen:signal "STOP"
    site:serve "--max-workers 1"
    gate.await_runs(2)
    frozen:signal "CONT"
    assert.equal("free", queue:submit(jobs.echo, "free"):get(60)) -- only a stop can make room
    gate.open()
    assert.equal(2, future:get(60))
    helpers.has_counts(queue, { completed = 2, failed = 0, active = 0, queued = 0 })
  end)

  it("fails alone, and is logged, if its worker cannot store what it returns", function()
    local site <close>, queue = open_site()
    local worker = site:serve()
    for _, count in ipairs { 100001, 600000 } do
      assert.equal("transfer", helpers.failure(queue:submit(jobs.many, count)).kind)
    end
    helpers.refuses("table value", queue.map, queue, jobs.unspeakable, { 1 })
    assert.equal(100000, select("#", queue:submit(jobs.many, 100000):get(60)))
    helpers.has_counts(queue, { completed = 1, failed = 3 })
    assert.equal(2, helpers.count(worker:output(), "(jobs.many) failed: transfer"))
  end)

  it("runs again when the server goes back to before it was taken", function()
    local site <close>, queue, server = open_site()
    local gate = site:gate()
    local future = queue:submit(jobs.hold, gate.path, 0.08)
    server:call "SAVE"
    site:serve "--max-workers 2 --lease 1"
    gate.await_runs(1)
    server:kill()
    server.flags = "--appendonly no" -- so it starts from the snapshot
    server:start()
    gate.await_runs(2)
    gate.open()
    assert.equal(2, future:get(60))
  end)

  it("never gets the outcome of an earlier one with its id", function()
    local site <close>, queue = open_site()
    local view = queue:with { id = "again" }
    site:serve "--isolation state"
    for round = 1, 200 do
      local future = view:submit(jobs.echo, round)
      while round % 2 == 0 and future:status() ~= "done" do
        tidepool.sleep(0)
      end
      assert.same({ round, true }, { future:get(60), queue:forget "again" })
      assert.is_true(view:after(1000, jobs.echo):cancel() and queue:forget "again")
      local failed = queue:submit(jobs.fail_until, site:gate("gate" .. round).path, 2)
      assert.is_true(failed:wait(60))
      assert.is_true(queue:retry(failed:id()):get(60))
    end
  end)

  it("draws a warning while no worker serves its queue", function()
    local site <close> = open_site()
    local source = [[
      local future = require("tidepool.redis").connect(arg[1], { name = "tpyo" }):submit "jobs.echo"
      repeat tidepool.sleep(0.05) until io.open(arg[2]):read "a" ~= ""
    ]]
    local log = site.server.folder .. "/log"
    helpers.script(source, nil, ("%s %s 2>%s"):format(site.server.url, log, log))
    helpers.contains(helpers.read(log), "queue 'tpyo' has no workers")
  end)

  it("is submitted by a script whose standard streams are closed", function()
    local site <close>, queue = open_site()
    local source = [[
      local queue = require("tidepool.redis").connect(arg[1])
      io.stderr:write "FLUSHALL\r\n"
      queue:submit "jobs.echo"
    ]]
    assert.equal(0, helpers.script(source, nil, site.server.url .. " <&- 2>&-").status)
    assert.equal(1, queue:stats().queued)
  end)

  it("outlives a kill of the server, after which both sides go on", function()
    local site <close>, queue, server = open_site "--appendfsync always"
    local gate, worker = site:gate(), site:serve "--max-workers 1"
    local running, queued = queue:submit(jobs.hold, gate.path), queue:submit(jobs.echo, 2)
    gate.await_runs(1)
    eventually(function() return running:status() == "running" end)
    server:kill()
    assert.equal("unavailable", helpers.raised(queue.submit, queue, jobs.echo).kind)
    gate.open()
    gate.await_exits(1)
    eventually(function() return worker:output():find "trying again" end)
    server:start()
    assert.same(
      { 1, 2, 3 },
      { running:get(60), queued:get(60), queue:submit(jobs.echo, 3):get(60) }
    )
    assert.equal(1, gate.runs())
  end)

  it("of a map that is under way is sent again while the server takes none", function()
    for _, batch in ipairs { false, 1 } do
      local site <close>, queue, server = open_site()
      local pool, items = tidepool.new { isolation = "state" }, tidepool.channel()
      local _ <close> = setmetatable({}, { __close = function() pool:close(0) end })
      local map = pool:submit(function()
        return queue
          :with({ batch = batch })
          :map("jobs.echo", function() return (items:receive(60)) end)
      end)
      items:send(1)
      eventually(function() return queue:stats().queued == 1 end)
      server:call("CONFIG", "SET", "min-replicas-to-write", 1)
      items:send(2)
      items:close()
      eventually(function()
        local refusals = server:call("INFO", "errorstats"):match "NOREPLICAS:count=(%d+)"
        return map:wait(0) or tonumber(refusals or 0) > 5
      end)
      server:call("CONFIG", "SET", "min-replicas-to-write", 0)
      site:serve()
      assert.same({ 1, 2 }, map:get(60))
    end
  end)

  it("fails if the server has lost it, and later ones run", function()
    local site <close>, queue, server = open_site()
    site:serve()
    queue:submit(jobs.echo):get(60)
    local lost = queue:after(1e6, jobs.echo)
    server:call "FLUSHALL"
    server:call("SCRIPT", "FLUSH")
    server:call("CLIENT", "KILL", "TYPE", "pubsub")
    contains(failure(lost), "unavailable: the server no longer has job")
    assert.equal(1, queue:submit(jobs.echo, 1):get(60))
  end)

  it("is refused by a full server, which still drains", function()
    local site <close>, queue, server = open_site "--maxmemory 4mb"
    local futures, ok, last = {}, true, nil
    while ok do
      futures[#futures + 1] = last
      ok, last = pcall(queue.submit, queue, "string.len", ("x"):rep(50000))
    end
    assert.matches("^unavailable: .*maxmemory", tostring(last))
    server:call("CONFIG", "SET", "maxmemory", "1mb")
    site:serve "--allow string"
    for _, future in ipairs(futures) do
      assert.equal(50000, future:get(60))
    end
    helpers.has_counts(queue, { completed = #futures, queued = 0 })
  end)
end)

describe("tidepool serve #needs_own_executor", function()
  it("finishes its jobs at SIGTERM, and takes no more", function()
    local site <close>, queue = open_site()
    local gate, worker = site:gate(), site:serve "--max-workers 1"
    local running = queue:submit(jobs.hold, gate.path)
    gate.await_runs(1)
    queue:submit(jobs.echo)
    worker:signal "TERM"
    eventually(function() return worker:output():find "stopping" end)
    gate.open()
    assert.same({ 1, 0 }, { running:get(60), worker:wait() })
    helpers.has_counts(queue, { workers = 0, queued = 1, active = 0 })
  end)

  it("hands back what the grace does not cover, at no cost to the job", function()
    local site <close>, queue = open_site()
    local gate = site:gate()
    local future = queue:submit(jobs.hold, gate.path)
    for run = 1, 3 do
      local worker = site:serve "--grace 0"
      gate.await_runs(run)
      worker:signal "TERM"
      assert.equal(0, worker:wait())
      assert.equal("queued", future:status())
    end
  end)

  it("says what is wrong with its words", function()
    local site <close>, _, server = open_site()
    for words, part in pairs {
      ["serve --allow jobs"] = "needs a URL",
      ["serve @"] = "needs --allow",
      ["serve @ --allow absent"] = "module 'absent'",
      ["serve @ --allow jobs --lease x"] = "--lease takes a number",
      ["serve @ --allow jobs --max-workers 0"] = "max_workers",
      ["serve @.none --allow jobs"] = "is unavailable",
      ["status @ --allow jobs"] = "no option --allow",
    } do
      local result = helpers.shell(site:command((words:gsub("@", server.url))))
      assert.not_equal(0, result.status)
      contains(result.err, part)
    end
  end)

  it("gives way to a script of that name", function()
    local folder <close> = helpers.folder()
    helpers.write(folder "serve", "print(...)")
    assert.equal(
      "x\n",
      helpers.shell(("cd %s && %s serve x"):format(folder.path, helpers.host)).out
    )
  end)
end)

describe("tidepool status #needs_own_executor", function()
  it("shows the figures, the workers and the failures, as plain text", function()
    local site <close>, queue, server = open_site()
    local worker = site:serve()
    failure(queue:with({ id = "bad\27[2J" }):submit(jobs.raise, "line\nbreak"))
    local result =
      helpers.shell("TIDEPOOL_REDIS_URL=" .. server.url .. " " .. site:command "status")
    assert.matches("workers +1\n.*failed +1\n.*\nworker %S+:" .. worker.id .. "\n", result.out)
    assert.matches("\nfailed bad%C+jobs.raise  error: line%C+break\n$", result.out)
  end)
end)
