local helpers = require "spec.helpers"
local jobs = require "jobs"
local tidepool = require "tidepool"

local function outcomes_of(...)
  local list = {}
  for index, ok, value in ... do
    list[index] = ok and value or value.kind
  end
  return list
end

describe("a batch", function()
  it("is one task, whose items share a state that no other batch sees", function()
    local pool <close>, count = tidepool.new(), 0
    local function next_count()
      count = count + 1
      return count
    end
    assert.same({ 1, 2, 3, 1, 2 }, pool:with({ batch = 3 }):map(next_count, helpers.range(5)))
    helpers.has_counts(pool, { submitted = 2 })
    helpers.refuses(
      "'batch' and 'key' cannot go together",
      pool.with,
      pool:with { key = 1 },
      { batch = 2 }
    )
    helpers.refuses("option 'batch' must be a number of items", pool.with, pool, { batch = 0 })
  end)

  it("of `true` grows for quick items, and shares out the costly ones that it meets", function()
    local pool <close> = tidepool.new { max_workers = 2 }
    local arrivals = tidepool.store()
    -- The last two can end only side by side, and those before them outlast any batch's time.
    local results = pool:with({ batch = true }):map(function(i)
      if i > 19998 then
        arrivals:add "n"
        repeat
          tidepool.sleep(0.001)
        until arrivals:get "n" == 2
      elseif i > 19995 then
        tidepool.sleep(0.1)
      end
      return i
    end, tidepool.range(1, 20000))
    assert.same(helpers.range(20000), results)
    assert.is_true(pool:stats().submitted < 5000)
  end)

  it("keeps what it had finished when its worker process crashes", function()
    local pool <close> = tidepool.new { isolation = "process" }
    local items = { 1, ("x"):rep(20000), { "table" }, "crash", 5 }
    local outcomes = outcomes_of(pool:with({ batch = 5 }):imap(jobs.misbehave, items))
    assert.same({ 1, items[2], items[3], "crashed", "crashed" }, outcomes)
  end)

  it("returns more than a worker process's journal holds, and the script's own objects", function()
    local pool <close>, Class = tidepool.new { isolation = "process" }, { __len = rawlen }
    local view = pool:with { batch = 600 }
    local texts = view:map(function(i) return ("x"):rep(1000) .. i end, tidepool.range(1, 600))
    assert.equal(("x"):rep(1000) .. 600, texts[600])
    local objects = view:map(function(i) return setmetatable({ i }, Class) end, { 1, 2 })
    assert.is_true(objects[2][1] == 2 and getmetatable(objects[2]) == Class)
  end)

  it("tells on_error and retry_if of each item, and never of itself", function()
    local calls = tidepool.channel()
    local pool = tidepool.new {
      retries = 3,
      retry_if = function(err) return not calls:send("asked " .. err.kind) end,
      on_error = function(err) calls:send("told " .. err.kind) end,
    }
    local view = pool:with { batch = 4, memory_limit = 1 << 20 }
    local outcomes = outcomes_of(view:imap(jobs.misbehave, { 1, "error", "memory", 4 }))
    pool:close()
    local seen = helpers.drain(calls)
    table.sort(seen)
    assert.same({ 1, "error", "memory", 4 }, outcomes)
    assert.same({ "asked error", "told error", "told memory" }, seen)
  end)

  it("fails only the item that cannot travel, and stops at a map's first failure", function()
    local pool <close>, ran = tidepool.new(), tidepool.store()
    local view = pool:with { batch = 10 }
    assert.same(
      { 1, "transfer", 3 },
      outcomes_of(view:imap(jobs.echo, { 1, coroutine.create(print), 3 }))
    )
    local err = helpers.raised(
      view.map,
      view,
      function(i) assert(ran:add "n" < 2, i) end,
      helpers.range(10)
    )
    assert.same({ 2, 2 }, { err.index, ran:get "n" })
  end)

  it("gives up a kept state after an item's error, if the pool asks for that", function()
    local pool <close> = tidepool.single { reuse_state = "until_error" }
    local function count(item)
      _G.count = (_G.count or 0) + 1
      return assert(item and _G.count)
    end
    assert.same(
      { 1, "error", 1, 2 },
      outcomes_of(pool:with({ batch = 4 }):imap(count, { true, false, true, true }))
    )
  end)

  it("works in a sandbox, and under a queue that holds nothing", function()
    local pool <close> = tidepool.new {
      sandbox = true,
      isolation = os.getenv "ISOLATION" or "state",
      queue_limit = 0,
      on_full = "reject",
    }
    assert.same(
      helpers.range(3000),
      pool:with({ batch = true }):map(math.abs, tidepool.range(1, 3000))
    )
  end)
end)

describe("a reduce", function()
  it("over an endless range stops at the first failure, wherever that is", function()
    local pool <close> = tidepool.new { max_workers = 2 }
    local function step(_, i)
      while i == 1 do
        tidepool.sleep(1000)
      end
      error "second"
    end
    local err = helpers.raised(pool.reduce, pool, 0, step, jobs.add, tidepool.range(1, 1 << 60))
    assert.equal(1, err.index % (1 << 20))
    assert.is_true(pool:wait_idle(60))
  end)

  it("ends with the task that runs it #needs_pool_in_task", function()
    local pool <close> = tidepool.new { max_workers = 3 }
    local gate <close> = helpers.gate()
    local future = pool:submit(
      function() pool:reduce(0, gate.pass, jobs.add, tidepool.lines "README.md") end
    )
    gate.await_arrivals(1)
    future:cancel()
    assert.equal("cancelled", helpers.failure(future).kind)
    assert.is_true(pool:wait_idle(60))
  end)

  it("names the item that cannot travel, or at which a run timed out", function()
    local pool <close> = tidepool.new { timeout = 0.5 }
    local items = helpers.range(100)
    items[42] = { file = io.open "/dev/null" }
    local err = helpers.raised(pool.reduce, pool, 0, jobs.echo, jobs.add, items)
    assert.equal(42, err.index)
    helpers.contains(err.message, "item.file: a file cannot be sent to a task")
    items[42] = "timeout"
    err = helpers.raised(
      pool.reduce,
      pool,
      0,
      function(_, item) return jobs.misbehave(item) or 0 end,
      jobs.add,
      items
    )
    assert.same({ 42, "timeout" }, { err.index, err.kind })
    helpers.refuses(
      "its merge must be a function (got table)",
      pool.reduce,
      pool,
      0,
      jobs.add,
      items
    )
  end)

  it("starts each run from its own `initial`, even in a kept state", function()
    local pool <close>, Counter = tidepool.single { reuse_state = true }, { __len = rawlen }
    local function count(counter) counter.n = counter.n + 1 end
    local function merge(counter, more) counter.n = counter.n + more.n end
    local total = pool:reduce(setmetatable({ n = 0 }, Counter), count, merge, helpers.range(100))
    assert.is_true(total.n == 100 and getmetatable(total) == Counter)
  end)
end)

describe("--stats", function()
  local function stats_of(source) return helpers.script(source, helpers.host .. " --stats").err end

  it(
    "names the cure for quick items and for a large upvalue, and none for a batch #plain",
    function()
      local quick = "tidepool.new():with({ batch = %s }):map(math.abs, tidepool.range(1, 5000))"
      helpers.contains(stats_of(quick:format(false)), "pool:with { batch = true }")
      assert.not_matches("cure", stats_of(quick:format(true)))
      local large = stats_of [[
      local words = {}
      for i = 1, 50000 do words[i] = "word" .. i end
      tidepool.new():map(function(i) return words[i] end, tidepool.range(1, 200))
    ]]
      assert.matches("a copy of %d+ KiB.*tidepool%.share", large)
    end
  )
end)

describe("a run of reduce that crashes in a retry #needs_own_executor", function()
  it("has its first item as the index, and not that of an earlier error", function()
    local pool <close> = tidepool.new { isolation = "process", retries = 1, retry_delay = 0 }
    local function step(_, item)
      if tidepool.current().attempt > 1 then require("jobs").crash() end
      return assert(item < 2 and item)
    end
    local view = pool:with { batch = 2 }
    local err = helpers.raised(view.reduce, view, 0, step, math.max, { 1, 2 })
    assert.same({ "crashed", 1 }, { err.kind, err.index })
  end)
end)
