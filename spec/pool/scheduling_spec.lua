local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure, has_counts = helpers.failure, helpers.has_counts

describe("scheduling", function()
  local pool, log
  before_each(function()
    pool, log = tidepool.single(), tidepool.channel()
  end)
  after_each(function() pool:close() end)

  local function note(channel, value) channel:send(value or tidepool.now()) end

  it("runs higher priorities first, and equals in order", function()
    local gate <close> = helpers.gate()
    pool:submit(gate.pass)
    local expected, futures = {}, {}
    math.randomseed(3)
    for order = 1, 500 do
      local priority = ({ math.mininteger, -1, 0, 0, 1, 5, math.maxinteger })[math.random(7)]
      expected[order] = { priority, order }
      futures[order] = pool:with({ priority = priority }):submit(note, log, expected[order])
    end
    for order = 500, 1, -7 do
      futures[order]:cancel()
      table.remove(expected, order)
    end
    table.sort(expected, function(a, b) return a[1] > b[1] or a[1] == b[1] and a[2] < b[2] end)
    gate.open()
    pool:wait_idle()
    assert.same(expected, helpers.drain(log))
  end)

  it("retries errors and timeouts, with a delay that doubles and holds no worker", function()
    local future = pool
      :with({ retries = 3, retry_delay = 0.02, timeout = 0.5 })
      :submit(function(attempts)
        attempts:send(tidepool.now())
        if #attempts == 3 then tidepool.sleep(math.huge) end
        return assert(#attempts == 4)
      end, log)
    assert.is_true(future:get())
    local times = helpers.drain(log)
    assert.is_true(
      times[2] - times[1] >= 0.02 and times[3] - times[2] >= 0.04 and times[4] - times[3] >= 0.08
    )

    local waiting = pool:with({ retries = 1, retry_delay = 1000 }):submit(error)
    assert.equal(1, pool:submit(math.abs, 1):get())
    assert.equal("scheduled", waiting:status())
    waiting:cancel()
    assert.equal("cancelled", failure(waiting).kind)
  end)

  it("gives the last error when retries run out, and retries no other kind", function()
    local retrying = pool:with { retries = 2, memory_limit = 1e6 }
    assert.equal(
      3,
      failure(retrying:submit(function(attempts) error(attempts:send(1) and #attempts) end, log)).value
    )
    assert.equal(
      "memory",
      failure(retrying:submit(function(attempts) return attempts:send(1), ("x"):rep(1e8) end, log)).kind
    )
    assert.equal(4, #log)
    has_counts(pool, { submitted = 2, failed = 2 })
  end)

  it("runs delayed tasks in order of their time, holding no worker until then", function()
    local never = pool:after(1000, print)
    has_counts(pool, { workers = 0, scheduled = 1 })
    assert.is_true(pool:wait_idle(0))
    local before = tidepool.now()
    assert.is_true(pool:after(0.03, tidepool.now):get() - before >= 0.03)
    tidepool.all { pool:after(0.3, note, log, "late"), pool:after(0, note, log, "soon") }
    assert.same({ "soon", "late" }, helpers.drain(log))
    never:cancel()
  end)

  it("frees a cancelled timer's data at once #needs_pool_in_task", function()
    local held = tidepool.new { name = "held" }
    held:submit(type, 1):get()
    local future = pool:after(1000, print, held)
    held = nil -- luacheck: ignore 311
    collectgarbage()
    assert.equal(1, #helpers.threads "held-")
    future:cancel()
    helpers.eventually(function() return #helpers.threads "held-" == 0 end)
    assert.equal("cancelled", future:status())
  end)

  it("repeats from one period on, skipping missed ticks, until the first failure", function()
    local wide <close>, before = tidepool.new { max_workers = 4 }, tidepool.now()
    local future = wide:every(0.02, function(runs)
      runs:send(tidepool.now())
      if #runs == 1 then tidepool.sleep(0.11) end
      assert(#runs < 4, "enough")
    end, log)
    helpers.contains(failure(future), "enough")
    local times = helpers.drain(log)
    -- The ticks up to 0.12 s fell in the first run.
    for run, earliest in ipairs { 0.02, 0.14, 0.16, 0.18 } do
      assert.is_true(times[run] - before >= earliest)
    end
    has_counts(wide, { peak_workers = 1, submitted = 1, failed = 1 })
  end)

  it("counts a fixed delay from the end of a run, and ends on cancel", function()
    local future = pool:with({ fixed_delay = true }):every(0.03, function(runs)
      tidepool.sleep(0.02)
      runs:send(tidepool.now())
    end, log)
    local first = log:receive()
    assert.is_true(log:receive() - first >= 0.05)
    assert.is_true(future:cancel())
    assert.equal("cancelled", failure(future).kind)
  end)
end)
