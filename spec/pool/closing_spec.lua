local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure = helpers.failure

describe("shutting down", function()
  it(
    "refuses new work, finishes accepted work, and cancels repeating tasks #needs_pool_in_task",
    function()
      local pool, gate <close> = tidepool.single(), helpers.gate()
      local pass = gate.pass
      local accepted = {
        pool:submit(function() return pass() or pool:submit(math.abs, 1):get() end),
        pool:submit(math.abs, 2),
        pool:after(0.02, math.abs, 3),
      }
      local repeating = pool:every(1000, print)
      pool:shutdown()
      assert.equal("rejected", helpers.raised(pool.submit, pool, print).kind)
      assert.equal("cancelled", repeating:status())
      assert.is_false(pool:join(0.01))
      gate.open()
      assert.is_true(pool:join())
      assert.same({ 1, 2, 3 }, tidepool.all(accepted, 0))
    end
  )

  it("at once cancels everything, and counts what never started", function()
    local pool, gate <close> = tidepool.single { name = "abrupt" }, helpers.gate()
    local running, queued, delayed =
      pool:submit(gate.pass), pool:submit(print), pool:after(1000, print)
    gate.await_arrivals(1)
    assert.is_false(pool:join(0))
    assert.equal(2, pool:shutdown_now())
    assert.same({ "cancelled", "cancelled" }, { queued:status(), delayed:status() })
    assert.equal("cancelled", failure(running).kind)
    assert.is_true(pool:join())
    assert.equal(0, pool:shutdown_now())
    helpers.eventually(function() return #helpers.threads "abrupt" == 0 end)
  end)

  it("cancels when an error leaves the pool's scope", function()
    local future
    helpers.refuses("oops", function()
      local pool <close> = tidepool.new()
      future = pool:submit(tidepool.sleep, 1000)
      error "oops"
    end)
    assert.equal("cancelled", future:status())
  end)

  it("by collection does not block, and finishes accepted work", function()
    local gate <close> = helpers.gate()
    local future = tidepool.new({ name = "dropped" }):submit(gate.pass, "done")
    gate.await_arrivals(1)
    collectgarbage()
    gate.open()
    assert.equal("done", future:get())
    helpers.eventually(function() return #helpers.threads "dropped" == 0 end)
  end)
end)

describe("pool:close", function()
  it("cancels what is left at its timeout, and says if there was any", function()
    local pool, quick = tidepool.single(), tidepool.single()
    local futures =
      { pool:submit(tidepool.sleep, 1000), pool:submit(print), pool:after(1000, print) }
    assert.is_false(pool:close(0.001))
    for _, future in ipairs(futures) do
      assert.equal("cancelled", future:status())
    end
    quick:submit(type, 1)
    quick:every(1000, print)
    assert.is_true(quick:with({}):close(1000))
    assert.is_true(quick:close())
    helpers.refuses("timeout must be", pool.close, pool, "soon")
  end)
end)
