local executors = require "spec.conformance.executors"
local helpers = require "spec.helpers"
local jobs = require "jobs"
local tidepool = require "tidepool"

local failure, raised = helpers.failure, helpers.raised

executors.describe("a task", function(it)
  it("gives all its results, with their types and their nils", function(pool)
    local future = pool:submit(jobs.echo, 1, nil, 2.0, "\0é", { a = { false } }, nil)
    local results = table.pack(future:get())
    assert.same({ 1, nil, 2.0, "\0é", { a = { false } }, n = 6 }, results)
    assert.same({ "integer", "float" }, { math.type(results[1]), math.type(results[3]) })
    assert.same({ "done", true, false }, { future:status(), future:wait(0), future:cancel() })
  end)

  it("is retried after `unavailable`", function(pool)
    local folder <close> = helpers.folder()
    assert.equal(
      2,
      pool:with({ retries = 1 }):submit(jobs.connect_at_second_run, folder "runs"):get()
    )
  end)

  it("fails with what it raised, whatever the words", function(pool)
    for _, value in ipairs { "download interrupted!", "interrupted!", { code = 7 } } do
      local future = pool:submit(jobs.raise, value)
      local err = failure(future)
      assert.same({ "error", value, "failed" }, { err.kind, err.value, future:status() })
      helpers.contains(err.traceback, "jobs.lua")
    end
  end)

  it(
    "fails as `transfer` if its result cannot travel",
    function(pool) assert.equal("transfer", failure(pool:submit(jobs.coroutine)).kind) end
  )

  it("is retried as often as it may be", function(pool)
    local folder <close> = helpers.folder()
    local patient = pool:with { retries = 2 }
    assert.is_true(patient:submit(jobs.fail_until, folder "one", 3):get())
    assert.equal("error", failure(patient:submit(jobs.fail_until, folder "two", 4)).kind)
    assert.equal(3, jobs.runs(folder "two"))
  end)

  it("runs after a delay, and refuses a bad one", function(pool)
    assert.equal(1, pool:after(0.001, jobs.echo, 1):get())
    assert.equal(2, pool:after(-1, jobs.echo, 2):get())
    helpers.refuses("the delay must be a number of seconds", pool.after, pool, 0 / 0, jobs.echo)
  end)

  it("is waited for together with others", function(pool)
    local futures = { pool:submit(jobs.echo, 1), pool:submit(jobs.echo, 2) }
    assert.same({ 1, 2 }, tidepool.all(futures))
    assert.equal(3, tidepool.any { pool:submit(jobs.raise, "no"), pool:submit(jobs.echo, 3) })
  end)

  it("has its options checked in the same words", function(pool)
    helpers.refuses("did you mean 'timeout'?", pool.with, pool, { timeuot = 1 })
    helpers.refuses("option 'retries' must be a whole number", pool.with, pool, { retries = -1 })
    helpers.refuses("call it with a colon", pool.with, { retries = 1 })
  end)

  it("may be a closure, or a callable table", function(pool)
    local step = 2
    local callable = setmetatable({ 5 }, { __call = function(self, x) return self[1] + x end })
    assert.equal(3, pool:submit(function(x) return x + step end, 1):get())
    assert.equal(6, pool:submit(callable, 1):get())
    assert.same({ 6, 7 }, pool:map(callable, { 1, 2 }))
    assert.equal(6, pool:when({ pool:submit(jobs.echo, 1) }, callable):get())
  end, { needs = "a function that is in no module" })

  it("takes channels, stores and moved files", function(pool)
    local channel, store = tidepool.channel(), tidepool.store()
    local function file_with(text)
      local file = io.tmpfile()
      file:write(text):seek "set"
      return tidepool.move(file)
    end
    pool:submit(jobs.copy_out, channel, store, file_with "one", { file_with "two" }):get()
    assert.same({ "one", "two" }, { channel:receive(0), store:get "text" })
  end, { needs = "channels, stores, arrays and moved files in a task" })

  it(
    "submits subtasks to its own pool",
    function(pool) assert.equal(4, pool:submit(jobs.delegate, pool, 4):get()) end,
    { needs = "pools and futures in a task" }
  )

  it("waits for others, and fails as they do", function(pool)
    local one, bad = pool:submit(jobs.echo, 1), pool:submit(jobs.raise, "bad")
    failure(bad)
    assert.same({ 1, 1, 3 }, { pool:when({ one, one }, jobs.echo, 3):get() })
    local err = failure(pool:when({ one, bad }, jobs.echo))
    assert.same({ 2, "bad" }, { err.index, err.value })
  end, { needs = "`when`" })

  it("is a call of an actor, which keeps its object", function(pool)
    local counter <close> = pool:actor(jobs.new_counter)
    counter:call "add"
    assert.equal(2, counter:call("add"):get())
  end, { needs = "actors" })

  it("can tell its name and its attempt", function(pool)
    local current = pool:with({ name = "mine", retries = 1 }):submit(jobs.current_at, 2)
    assert.same({ name = "mine", attempt = 2, id = current:id() }, current:get())
  end)

  it("repeats until it is cancelled", function(pool)
    local folder <close> = helpers.folder()
    local future =
      pool:with(pool.purge and { id = "tick" } or {}):every(0.001, jobs.mark, folder "runs")
    helpers.eventually(function() return jobs.runs(folder "runs") >= 3 end)
    assert.is_true(future:cancel())
    assert.equal("cancelled", failure(future).kind)
  end, { needs = "`every`" })

  it("runs in turn with those of its key, which a map's function checks", function(pool)
    local folder <close> = helpers.folder()
    local paths = { folder "runs", folder "runs", folder "runs", folder "runs" }
    assert.same({ 1, 2, 3, 4 }, pool:with({ key = string.upper }):map(jobs.mark, paths))
    local careless = pool:with { key = function() return {} end }
    helpers.refuses("must return a string or a number", careless.map, careless, jobs.echo, { 1 })
  end, { needs = "`key`" })

  it("is retried only if retry_if says so", function(pool)
    local folder <close> = helpers.folder()
    local view = pool:with { retries = 5, retry_if = jobs.never }
    failure(view:submit(jobs.fail_until, folder "runs", 2))
    assert.equal(1, jobs.runs(folder "runs"))
  end, { needs = "`retry_if`" })

  it("is stopped by its timeout, its memory limit or a cancel", function(pool)
    local folder <close> = helpers.folder()
    assert.equal(
      "timeout",
      failure(pool:with({ timeout = 0.01 }):submit(jobs.hold, folder "a")).kind
    )
    assert.equal("memory", failure(pool:with({ memory_limit = 1 << 20 }):submit(jobs.hoard)).kind)
    local future = pool:submit(jobs.hold, folder "b")
    helpers.eventually(function() return jobs.runs(folder "b") > 0 end)
    assert.is_true(future:cancel())
    assert.equal("cancelled", failure(future).kind)
  end, {
    needs = "`timeout`, `memory_limit`, cancelling a running task",
    if_ignored = function(pool)
      local future = pool:with({ timeout = 1e-9, memory_limit = 1 }):submit(jobs.hoard)
      assert.same({ false, 1 << 24 }, { future:cancel(), future:get() })
    end,
  })

  it("may be kept in a sandbox", function(_, open)
    local pool <close> = open { sandbox = true }
    assert.equal("error", failure(pool:submit(function() return io.open "README.md" end)).kind)
  end, { needs = "`sandbox`" })

  it("has ended once the pool is idle, at any rate", function(pool)
    pool:configure { rate = 1000 }
    local futures = { pool:submit(jobs.echo, 1), pool:submit(jobs.echo, 2) }
    assert.same(
      { true, "done", 1000 },
      { pool:wait_idle(), futures[2]:status(), pool:options().rate }
    )
    pool:configure { rate = math.huge }
    assert.same({}, pool:tasks "queued")
  end)

  it("is refused once the pool is shut down", function(pool)
    pool:shutdown()
    assert.equal("rejected", raised(pool.submit, pool, jobs.echo).kind)
    assert.is_true(pool:join())
  end, { needs = "`shutdown`, `join`" })
end)

-- This needs a new worker: a queue's worker that has just run quick jobs takes further ones in advance.
executors.describe("an urgent task", function(it)
  it("goes ahead of those with a lower priority", function(pool)
    local urgent, folder <close> = pool:with { priority = 1 }, helpers.folder()
    pool:submit(jobs.hold, folder "gate")
    local other = pool:submit(jobs.hold, folder "other gate")
    helpers.eventually(
      function() return jobs.runs(folder "gate") + jobs.runs(folder "other gate") == 2 end
    )
    local late = pool:submit(jobs.mark, folder "runs")
    local early = urgent:submit(jobs.mark, folder "runs")
    jobs.mark(folder "gate.open")
    late:wait()
    jobs.mark(folder "other gate.open")
    assert.same({ 2, 1, 1 }, tidepool.all { late, early, other })
  end, {
    needs = "`priority`",
    if_ignored = function(pool)
      assert.equal(1, pool:with({ priority = -1 }):submit(jobs.echo, 1):get(0))
    end,
  })
end)

describe("the manual's table of executors #needs_own_executor", function()
  it("has a spec for each row", function()
    local specs = helpers.shell("cat spec/conformance/*_spec.lua").out
    assert.is_not_nil(next(executors.abilities))
    for row in pairs(executors.abilities) do
      helpers.contains(specs, ('needs = "%s"'):format(row))
    end
  end)

  it("leaves a queue no method of a pool that is simply missing", function()
    local site <close>, queue = require "spec.queues.site"()
    for name in pairs(debug.getmetatable(tidepool.new()).__index) do
      assert.is_function(queue[name], name .. " of " .. site.server.url)
    end
  end)
end)
