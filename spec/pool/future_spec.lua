local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure, contains = helpers.failure, helpers.contains

describe("a future", function()
  local pool
  before_each(function() pool = tidepool.new { max_workers = 4 } end)
  after_each(function() pool:close() end)

  it("gives all results, as fresh copies, as often as asked", function()
    local future = pool:submit(function(a, b) return a + b, { a } end, 1, 2)
    local sum, list = future:get()
    list[1] = "changed"
    assert.equal(3, sum)
    assert.same({ true, 3, { 1 } }, { future:result() })
    assert.equal("done", future:status())
    assert.is_false(future:cancel())
    contains(future, "(done)")
  end)

  it("counts `nil, reason` as success", function()
    assert.same({ true, nil, "why" }, { pool:submit(function() return nil, "why" end):result() })
  end)

  it("leaves the task running when its own wait runs out", function()
    local gate <close> = helpers.gate()
    local future = pool:submit(gate.pass, "late")
    assert.is_false(future:wait(0))
    assert.equal("pending", helpers.raised(future.get, future, 0.01).kind)
    assert.equal("pending", select(2, future:result(0)).kind)
    assert.is_false(pool:wait_idle(0.01))
    gate.open()
    assert.equal("late", future:get())
  end)

  it("raises a typed error with the task's own frames", function()
    local function inner() error "boom" end
    local line = debug.getinfo(inner, "S").linedefined
    local future = pool:submit(function() inner() end)
    local err = helpers.raised(future.get, future)
    local place = "spec/pool/future_spec.lua:" .. line
    assert.same(
      { "error", place .. ": boom", place .. ": boom" },
      { err.kind, err.message, err.value }
    )
    contains(err.traceback, place .. ": in function 'inner'")
    assert.equal(err.message, tostring(err))
    assert.equal("<" .. err.message .. ">", "<" .. err .. ">")
    assert.equal("failed", future:status())
  end)

  it("keeps a raised value where that can travel, and its text regardless", function()
    local err = failure(pool:submit(error, { code = 7, message = "no" }))
    assert.same({ "no", { code = 7, message = "no" } }, { err.message, err.value })
    err = failure(pool:submit(function()
      error(setmetatable({ io.tmpfile() }, { __tostring = function() return "worded" end }))
    end))
    assert.same({ "error", "worded" }, { err.kind, err.message, err.value })
    contains(failure(pool:submit(error)), select(2, pcall(error)) or "nil value")
    contains(failure(pool:submit(error, setmetatable({}, { __tostring = error }))), "table value")
  end)

  it("has an error that can travel itself", function()
    local err = failure(pool:submit(error, "x"))
    assert.equal("x!", pool:submit(function() return err .. "!" end):get())
  end)

  it("is refused for a task that is no function, and the pool goes on", function()
    helpers.refuses("a task must be a function (got string)", pool.submit, pool, "print(1)")
    helpers.refuses("tidepool.pool expected", pool.submit, print)
    assert.equal(1, pool:submit(math.abs, -1):get())
  end)

  it("shows in the statistics", function()
    pool:submit(tidepool.sleep, 0.02):get()
    failure(pool:submit(error))
    pool:after(math.huge, print):cancel()
    helpers.has_counts(
      pool,
      { submitted = 3, completed = 1, failed = 1, cancelled = 1, scheduled = 0 }
    )
    local run = pool:stats().run
    assert.is_true(run.p50 <= run.p99 and run.p99 <= run.max and run.p99 >= 0.02)
    assert.is_true(pool:stats().wait.max > 0)
  end)

  it("is freed without recursion at the end of a long chain #needs_pool_in_task", function()
    local future = pool:submit(math.abs, 1)
    for _ = 1, helpers.is_sanitized and 2000 or 100000 do
      future = pool:submit(function(previous) return previous end, future)
    end
    pool:wait_idle()
    collectgarbage()
    assert.equal("done", future:get():status())
  end)
end)

describe("an unread failure", function()
  it("is reported, and makes the host exit 1", function()
    local run = helpers.script [[
      tidepool.new():submit(function() error "lost?" end):wait()
    ]]
    assert.equal(1, run.status)
    assert.matches("unread failure.*job.lua:1: lost%?.*stack traceback", run.err)
  end)

  it("is reported before the script goes on, once nothing refers to it", function()
    local run = helpers.script [[
      local pool = tidepool.new()
      pool:submit(error, "first")
      pool:close()
      collectgarbage()
      io.stderr:write "second"
    ]]
    assert.matches("first.*second", run.err)
  end)

  it("is reported at an exit that does not close the state", function()
    local run = helpers.script(
      [[
      local pool = tidepool.new()
      local kept = pool:submit(error, "kept")
      pool:close()
      tidepool.new():submit(tidepool.sleep, 100)
      exit(0)
    ]],
      helpers.stock_lua .. " -e 'exit = os.exit'"
    )
    assert.matches("1 unfinished task.*unread failure.*kept", run.err)
  end)

  it("is not what was read, cancelled, dropped, or given to all or any", function()
    local run = helpers.script [[
      local pool = tidepool.new()
      pool:submit(error):result()
      pool:after(9, error):cancel()
      local function failed() local future = pool:submit(error) future:wait() return future end
      pcall(tidepool.all, { failed(), failed() })
      pcall(tidepool.any, { failed(), failed() })
      pcall(pool.map, pool, error, { 1, 2, 3 })
      local full, gate = tidepool.single { queue_limit = 0, on_full = "drop_new" }, tidepool.channel()
      full:submit(function() gate:receive() end)
      full:submit(error)
      gate:close()
    ]]
    assert.same({ 0, "" }, { run.status, run.err })
  end)
end)
