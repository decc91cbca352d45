local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure = helpers.failure

describe("subtasks #needs_pool_in_task", function()
  for _, workers in ipairs { 1, 3 } do
    it(("divide and conquer on %d worker(s), past a full queue"):format(workers), function()
      local pool <close> =
        tidepool.new { max_workers = workers, queue_limit = 0, on_full = "reject" }
      local function fibonacci(n)
        if n < 2 then return n end
        local one, other = pool:submit(fibonacci, n - 1), pool:submit(fibonacci, n - 2)
        return one:get() + other:get()
      end
      assert.equal(55, pool:submit(fibonacci, 10):get())
      helpers.has_counts(pool, { completed = 177, rejected = 0 })
    end)
  end

  it("run in place for maps, combinators, delays and retries, each in its own state", function()
    local pool <close> = tidepool.single()
    local results = pool:submit(function()
      _G.total = 10
      local attempts = tidepool.channel()
      return {
        pool:map(function(x)
          _G.total = _G.total + x
          return _G.total
        end, { 1, 2 }),
        tidepool.all { pool:submit(math.abs, 3), pool:after(0.01, math.abs, 4) },
        tidepool.any { pool:submit(error), pool:submit(math.abs, 5) },
        pool
          :with({ retries = 1, retry_delay = 0.01 })
          :submit(function() return assert(attempts:send(1) and #attempts == 2) end)
          :get(),
      }
    end)
    assert.same({ { 11, 12 }, { 3, 4 }, 5, true }, results:get())
  end)

  it("do not run in place for a timed wait or a channel wait", function()
    local pool <close> = tidepool.single()
    local future = pool:submit(function()
      local channel = tidepool.channel()
      local subtask = pool:submit(function() channel:send(1) end)
      return subtask:wait(0.02), channel:receive(0.02), subtask:status()
    end)
    assert.same({ false, nil, "queued" }, { future:get() })
  end)

  it("stop running in place once `any` has its answer from another worker", function()
    local pool <close> = tidepool.new { max_workers = 2 }
    local future = pool:submit(function()
      local go = tidepool.channel()
      local quick = pool:submit(function() return go:receive() end)
      return tidepool.any {
        quick,
        pool:submit(function() return go:send "quick" and tidepool.sleep(math.huge) end),
      }
    end)
    assert.equal("quick", future:get(60))
  end)

  it("fail past the stated depth", function()
    local pool <close> = tidepool.single()
    local function descend(levels)
      return levels == 0 and "bottom" or pool:submit(descend, levels - 1):get()
    end
    assert.equal("bottom", pool:submit(descend, 200):get())
    helpers.contains(failure(pool:submit(descend, 201)), "nested too deep")
  end)

  it("pass on their kind and value, but `pending` becomes `error`", function()
    local pool <close> = tidepool.single()
    local err = failure(pool:submit(function()
      pool:submit(function() error { code = 1 } end):get()
    end))
    assert.same({ "error", { code = 1 } }, { err.kind, err.value })
    helpers.contains(err.traceback, "raised again")
    local function wait_for(options, timeout)
      local subtask = pool:with(options):submit(tidepool.sleep, math.huge)
      local _ <close> = setmetatable({}, { __close = function() subtask:cancel() end })
      subtask:get(timeout)
    end
    assert.equal("timeout", failure(pool:submit(wait_for, { timeout = 0.01 })).kind)
    assert.equal("error", failure(pool:submit(wait_for, {}, 0.01)).kind)
  end)

  for _, workers in ipairs { 1, 4 } do
    it(("all stop with the root, on %d worker(s)"):format(workers), function()
      local pool <close>, reached = tidepool.new { max_workers = workers }, tidepool.channel()
      local function branch(depth)
        if depth == 0 then return reached:send(true) and tidepool.sleep(math.huge) end
        tidepool.all {
          pool:submit(branch, depth - 1),
          pool:submit(branch, depth - 1),
          pool:after(1000, print),
        }
      end
      local root = pool:submit(branch, 5)
      reached:receive()
      root:cancel()
      assert.is_true(pool:wait_idle(60))
      local stats = pool:stats()
      assert.same(
        { 0, 0, stats.submitted },
        { stats.scheduled, stats.completed, stats.cancelled + stats.failed }
      )
    end)
  end

  it("stop with a timed-out ancestor, across pools and past a parent that has finished", function()
    local pool <close> = tidepool.new()
    local other <close> = tidepool.new()
    local handed = tidepool.channel()
    local root = pool:with({ timeout = 1 }):submit(function()
      handed:send(other:submit(function() return other:submit(tidepool.sleep, math.huge) end):get())
      tidepool.sleep(math.huge)
    end)
    assert.equal("cancelled", failure(handed:receive(60)).kind)
    assert.equal("timeout", failure(root).kind)
  end)

  it("cannot outlive a stopped parent by being submitted in its clean-up", function()
    local pool <close>, handed = tidepool.new(), tidepool.channel()
    local parent = pool:submit(function()
      local _ <close> = setmetatable(
        {},
        { __close = function() handed:send(pool:submit(tidepool.sleep, 1000)) end }
      )
      handed:send(true)
      tidepool.sleep(math.huge)
    end)
    handed:receive()
    parent:cancel()
    assert.equal("cancelled", handed:receive(60):status())
  end)

  it("leave a task that is not one to finish, when its waiter is stopped", function()
    local pool, started = tidepool.single(), tidepool.channel()
    local gate <close> = helpers.gate()
    local handed, pass = tidepool.channel(), gate.pass
    local waiter = pool:submit(function() handed:receive():get() end)
    local stranger = pool:submit(function()
      started:send(true)
      pass()
      tidepool.sleep(0.1)
      return "finished"
    end)
    handed:send(stranger)
    started:receive()
    waiter:cancel()
    assert.equal("cancelled", failure(waiter).kind)
    gate.open()
    pool:close()
    assert.equal("finished", stranger:get(0))
  end)

  it("may use a pool of their own, but not wait for the one they run in", function()
    local pool <close> = tidepool.single()
    assert.same(
      { 1 },
      pool
        :submit(function()
          local own <close> = tidepool.new()
          return own:map(math.abs, { -1 })
        end)
        :get()
    )
    for _, method in ipairs { "wait_idle", "join", "close" } do
      helpers.contains(failure(pool:submit(function() pool[method](pool) end)), "its own pool")
    end
  end)
end)
