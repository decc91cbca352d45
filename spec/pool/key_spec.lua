local helpers = require "spec.helpers"
local tidepool = require "tidepool"

describe("key", function()
  it("holds tasks in the queue, with no worker, while other keys go ahead", function()
    local pool <close> = tidepool.new { max_workers = 4 }
    local gate <close> = helpers.gate()
    pool:with({ key = 1 }):submit(gate.pass)
    local held = pool:with({ key = 1.0, priority = 9 }):submit(math.abs, -1)
    assert.equal(2, pool:with({ key = "1" }):submit(math.abs, -2):get())
    assert.equal("queued", held:status())
    helpers.has_counts(pool, { active = 1, queued = 1 })
    assert.is_false(pool:wait_idle(0))
    gate.open()
    assert.equal(1, held:get())
  end)

  it("keeps the order of submission through retries, delays, inputs and cancels", function()
    local pool <close> = tidepool.new { max_workers = 4, retries = 2, retry_delay = 1e-4 }
    local log, store, expected = tidepool.channel(), tidepool.store(), { {}, {}, {} }
    local function work(key, id)
      assert(store:add(key) == 1, "two at once")
      log:send { key, id }
      store:add(key, -1)
      assert(id % 5 > 0 or store:add("tries " .. id) == 3)
    end
    math.randomseed(12)
    for id = 1, 300 do
      local key, choice = math.random(3), math.random(10)
      local view = pool:with { key = key, priority = math.random(3) }
      if choice == 1 then
        view:after(1000, work, key, id):cancel()
      else
        local _ = choice == 2 and view:after(0.001, work, key, id)
          or choice == 3 and view:when({ pool:after(0.001, math.abs, key) }, work, id)
          or view:submit(work, key, id)
        for _ = 1, id % 5 == 0 and 3 or 1 do
          table.insert(expected[key], id)
        end
      end
    end
    pool:close()
    local actual = { {}, {}, {} }
    for _, entry in ipairs(helpers.drain(log)) do
      table.insert(actual[entry[1]], entry[2])
    end
    assert.same(expected, actual)
    helpers.has_counts(pool, { failed = 0 })
  end)

  it("may be a function of a map's item, which the submitter calls", function()
    local pool <close> = tidepool.new { max_workers = 4 }
    local last, calls = tidepool.store(), 0
    local function parity(item)
      calls = calls + 1
      return "parity " .. item % 2
    end
    local function step(item) return last:add(item % 2) == (item + 1) // 2 end
    for _, is_in_order in ipairs(pool:with({ key = parity }):map(step, helpers.range(2000))) do
      assert.is_true(is_in_order)
    end
    assert.equal(2000, calls)
    local view = pool:with { key = function() end }
    helpers.refuses("must return a string or a number (got nil)", view.map, view, type, { 1 })
    helpers.refuses("may be a function only for a map", view.submit, view, type, 1)
    helpers.refuses("option 'key' must be", pool.with, pool, { key = 0 / 0 })
    helpers.refuses("option 'key' must be", pool.with, pool, { key = true })
  end)

  it("lets others have a turn between the runs of a repeating task", function()
    local pool <close> = tidepool.new()
    local view, ticks = pool:with { key = "k" }, tidepool.channel()
    view:when({ view:every(0.001, function() ticks:send(true) end) }, print)
    for _ = 1, 3 do
      assert.is_true(ticks:receive(60))
      assert.equal(1, view:submit(math.abs, -1):get(60))
    end
  end)

  it(
    "counts against queue_limit, and never lets the caller jump the line #needs_pool_in_task",
    function()
      local pool <close> = tidepool.new { max_workers = 2, queue_limit = 1, on_full = "reject" }
      local gate <close>, view = helpers.gate(), pool:with { key = "k" }
      view:submit(gate.pass)
      local oldest = view:submit(math.abs, 1)
      assert.equal("rejected", helpers.raised(view.submit, view, math.abs, 2).kind)
      pool:configure { on_full = "drop_oldest" }
      local newest = view:submit(math.abs, 3)
      assert.equal("rejected", helpers.failure(oldest).kind)
      pool:configure { on_full = "caller" }
      local outside <close> = tidepool.single()
      local late = outside:submit(function()
        return view:submit(function() return newest:status() end):get()
      end)
      gate.open()
      assert.equal("done", late:get())
    end
  )

  it(
    "does not keep a submitter waiting behind one whose key is busy #needs_pool_in_task",
    function()
      local pool <close> = tidepool.new { max_workers = 2, queue_limit = 1 }
      local holder <close>, other = helpers.gate(), helpers.gate()
      local view, outside = pool:with { key = "k" }, tidepool.cached()
      view:submit(holder.pass)
      pool:submit(other.pass)
      view:submit(type, 1)
      assert.is_false(outside:submit(function() view:submit(type, 1) end):wait(0.01))
      local plain = outside:submit(function() return pool:submit(math.abs, -1):get() end)
      assert.is_false(plain:wait(0.01))
      other.open()
      assert.equal(1, plain:get(60))
      holder.open()
      outside:close()
    end
  )

  it("waits without limit in a pool that has no queue", function()
    local pool <close> = tidepool.cached()
    local gate <close>, view = helpers.gate(), pool:with { key = "k" }
    for _ = 1, 3 do
      view:submit(gate.pass)
    end
    helpers.has_counts(pool, { workers = 1, queued = 2 })
  end)

  it("makes progress inside a task of a pool with one worker #needs_pool_in_task", function()
    local pool <close> = tidepool.single()
    local view = pool:with { key = "k" }
    local future = pool:submit(function()
      view:submit(math.abs, 1)
      local second = view:submit(math.abs, 2):get()
      view:submit(math.abs, 1)
      return second + #view:map(math.abs, { 1, 2, 3 })
    end)
    assert.equal(5, future:get(60))
  end)

  it("stays with a stuck task until that returns #needs_stuck_worker", function()
    local run = helpers.script [[
      local pool = tidepool.new { max_workers = 2 }
      local view, fifo = pool:with { key = "k" }, os.tmpname()
      os.execute(("rm %s; mkfifo %s"):format(fifo, fifo))
      view:with({ timeout = 0.01 }):submit(io.open, fifo):result()
      local next = view:submit(math.abs, -1)
      print(next:status(), pool:stats().stuck)
      io.open(fifo, "w"):close()
      print(next:get())
      os.remove(fifo)
    ]]
    assert.equal("queued\t1\n1\n", run.out)
  end)

  it("does not hang a close on a task that waits for its own key #needs_pool_in_task", function()
    local run = helpers.script [[
      local pool = tidepool.new()
      local view = pool:with { key = "k" }
      view:submit(function() view:submit(print, "never"):get() end)
      print(pool:close())
    ]]
    assert.equal("false\n", run.out)
    assert.matches("with its own key.*a wait that nothing can end", run.err)
  end)
end)

describe("a task that waits for the end of a long line of retries", function()
  it("runs it on its own worker, through keys and through inputs, beside unrelated work", function()
    local pool <close>, tries = tidepool.single { isolation = "state" }, tidepool.store()
    local count = helpers.is_sanitized and 200 or 1000
    local function fail_once(index) return assert(tries:add(index) > 1) and index + 1 end
    local future = pool:submit(function()
      local retrying, last = pool:with { retries = 1, retry_delay = 1e-6 }, nil
      pool:submit(type, "unrelated")
      for index = 1, count do
        last = retrying:with({ key = 1 }):submit(fail_once, index)
      end
      for _ = 1, count do
        last = retrying:when({ last }, fail_once)
      end
      return last:get()
    end)
    assert.equal(2 * count + 1, future:get())
  end)
end)
