local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local has_counts, eventually = helpers.has_counts, helpers.eventually

local function nothing() end

local function fill(pool, gate, count)
  local futures = {}
  for i = 1, count do
    futures[i] = pool:submit(gate.pass, i)
  end
  return futures
end

describe("a pool", function()
  it("grows from zero one worker at a time, and shrinks back to zero", function()
    local pool <close> = tidepool.new { max_workers = 4, keep_alive = math.huge }
    local gate <close> = helpers.gate()
    has_counts(pool, { workers = 0 })
    for i = 1, 4 do
      pool:submit(gate.pass)
      gate.await_arrivals(1)
      has_counts(pool, { active = i, workers = i })
    end
    gate.open()
    pool:wait_idle()
    has_counts(pool, { active = 0, workers = 4, idle = 4 })

    pool:configure { keep_alive = 0.01 }
    eventually(function() return pool:stats().workers == 0 end)
    has_counts(pool, { spawned = 4, retired = 4, peak_workers = 4 })
  end)

  it("retires no worker before its keep_alive", function()
    local pool <close> = tidepool.new { keep_alive = 0.2 }
    local before = tidepool.now()
    pool:submit(nothing):get()
    eventually(function() return pool:stats().workers == 0 end)
    assert.is_true(tidepool.now() - before >= 0.2)
  end)

  it("queues only once every worker is busy", function()
    local pool <close> = tidepool.new { max_workers = 4 }
    local gate <close> = helpers.gate()
    local futures = fill(pool, gate, 5)
    gate.await_arrivals(4)
    has_counts(pool, { active = 4, queued = 1, rejected = 0 })
    assert.same({ "running", "queued" }, { futures[4]:status(), futures[5]:status() })
  end)

  it("rejects the fifth task with four workers and no queue", function()
    local pool <close> = tidepool.new { max_workers = 4, queue_limit = 0, on_full = "reject" }
    local gate <close> = helpers.gate()
    fill(pool, gate, 4)
    assert.equal("rejected", helpers.raised(pool.submit, pool, nothing).kind)
    has_counts(pool, { submitted = 4, rejected = 1 })
  end)

  it("keeps to one worker under queue_first with an unbounded queue", function()
    local pool <close> = tidepool.new { max_workers = 4, growth = "queue_first" }
    local gate <close> = helpers.gate()
    fill(pool, gate, 10)
    has_counts(pool, { workers = 1, queued = 9 })
  end)

  it("grows under queue_first to the minimum, then only when the queue is full", function()
    local pool <close> =
      tidepool.new { min_workers = 2, max_workers = 3, queue_limit = 2, growth = "queue_first" }
    local gate <close> = helpers.gate()
    fill(pool, gate, 4)
    has_counts(pool, { workers = 2, queued = 2 })
    fill(pool, gate, 1)
    has_counts(pool, { workers = 3, queued = 2 })
  end)

  for growth, workers in pairs { idle_first = 1, spawn_first = 42 } do
    it(("has %d of 42 workers under %s for tasks one at a time"):format(workers, growth), function()
      local pool <close> = tidepool.new { max_workers = 42, growth = growth }
      for _ = 1, 100 do
        pool:submit(nothing):get()
      end
      has_counts(pool, { workers = workers })
    end)
  end

  it("runs a whole burst of tasks that wait for each other after one worker went idle", function()
    for _ = 1, 30 do
      local pool <close> = tidepool.new { max_workers = 16 }
      local gate <close> = helpers.gate()
      pool:submit(nothing):get()
      fill(pool, gate, 16)
      gate.await_arrivals(16)
      has_counts(pool, { active = 16, queued = 0 })
    end
  end)

  it("strands nothing when keep_alive is near the gap between submits", function()
    local pool <close> = tidepool.new { max_workers = 1, keep_alive = 60e-6 }
    math.randomseed(1)
    for i = 1, helpers.is_sanitized and 2000 or 10000 do
      assert(pool:submit(nothing):wait(60), i)
      local resume_at = tidepool.now() + math.random() * 250e-6
      repeat
      until tidepool.now() > resume_at
    end
    assert.is_true(pool:stats().spawned > 1)
  end)

  it(
    "holds its cap, and rejects nothing, when 16 threads submit to it cold #needs_pool_in_task",
    function()
      local pool <close> = tidepool.new { max_workers = 2 }
      local submitters <close> = tidepool.fixed(16)
      local start, gate <close> = helpers.gate(), helpers.gate()
      local pass_start, pass = start.pass, gate.pass
      for _ = 1, 16 do
        submitters:submit(function()
          pass_start()
          pool:submit(pass)
        end)
      end
      start.await_arrivals(16)
      start.open()
      submitters:wait_idle()
      has_counts(pool, { peak_workers = 2, active = 2, queued = 14, rejected = 0 })
    end
  )

  it("shrinks under a trickle after a burst, as the system sees it too", function()
    local pool <close> = tidepool.new { name = "trickle", max_workers = 16, keep_alive = 0.3 }
    local gate <close> = helpers.gate()
    fill(pool, gate, 16)
    gate.await_arrivals(16)
    assert.equal(16, #helpers.threads "trickle-")
    gate.open()
    eventually(function()
      pool:submit(nothing):get()
      return pool:stats().workers == 1 and #helpers.threads "trickle-" == 1
    end)
  end)

  it("has its worker free by the time a future resolves", function()
    local pool <close> = tidepool.new { max_workers = 1, queue_limit = 0, on_full = "reject" }
    for _ = 1, 2000 do
      pool:submit(nothing):get()
    end
    has_counts(pool, { completed = 2000, rejected = 0 })
  end)

  it("starts its minimum on demand or by prestart, and keeps it", function()
    local pool <close> = tidepool.new { min_workers = 3, max_workers = 5, keep_alive = 0 }
    has_counts(pool, { workers = 0 })
    assert.equal(3, pool:prestart())
    assert.equal(0, pool:prestart())
    local gate <close> = helpers.gate()
    fill(pool, gate, 5)
    gate.await_arrivals(5)
    gate.open()
    eventually(function() return pool:stats().workers == 3 and pool:stats().idle == 3 end)
    has_counts(pool, { retired = 2 })
  end)

  it("has its prestarted workers ready for the very next submit", function()
    for _ = 1, 50 do
      local pool <close> = tidepool.fixed(2, { queue_limit = 0, on_full = "reject" })
      pool:prestart()
      has_counts(pool, { idle = 2 })
    end
  end)

  it("makes no wake-ups while idle #needs_one_process", function()
    local pool <close> = tidepool.new { name = "dozing", min_workers = 1, keep_alive = 0 }
    local thread = pool
      :submit(function() return io.open("/proc/thread-self/stat"):read "n" end)
      :get()
    -- The system shows the call that a thread sleeps in. A futex's fourth argument is its deadline.
    local function seconds_until_it_wakes()
      local call = helpers.read("/proc/self/task/" .. thread .. "/syscall")
      local address = tonumber(call:match "^%d+ %S+ %S+ %S+ (%S+)" or "")
      if not address or address == 0 then return address and math.huge or 0 end
      local memory <close> = assert(io.open("/proc/self/mem", "rb"))
      memory:setvbuf "no"
      memory:seek("set", address)
      return string.unpack("l", memory:read(8) or ("\0"):rep(8)) - tidepool.now()
    end
    eventually(function() return seconds_until_it_wakes() > 1e8 end)
  end)
end)

describe("configure", function()
  it("starts queued tasks at once when the cap is raised", function()
    local pool <close> = tidepool.new { max_workers = 1 }
    local gate <close> = helpers.gate()
    fill(pool, gate, 6)
    pool:configure { max_workers = 4 }
    has_counts(pool, { active = 4, queued = 2 })
    gate.await_arrivals(4)
  end)

  it("lets running tasks finish when the cap is lowered, and starts none above it", function()
    local pool <close> = tidepool.new { max_workers = 3 }
    local gate <close> = helpers.gate()
    fill(pool, gate, 5)
    gate.await_arrivals(3)
    pool:configure { max_workers = 1 }
    gate.let_one_through()
    gate.let_one_through()
    eventually(function() return pool:stats().workers == 1 end)
    has_counts(pool, { active = 1, queued = 2, completed = 2 })
  end)

  it("changes nothing when the minimum would pass the maximum", function()
    local pool <close> = tidepool.new { max_workers = 2 }
    local before = pool:options()
    helpers.refuses("min_workers", pool.configure, pool, { min_workers = 3, keep_alive = 1 })
    helpers.refuses("growth", pool.configure, pool, { max_workers = 9, growth = "x" })
    helpers.refuses("'sandbox' is for tidepool.new", pool.configure, pool, { sandbox = true })
    assert.same(before, pool:options())
  end)

  it("sets defaults for later tasks", function()
    local pool <close> = tidepool.new()
    pool:configure { timeout = 0.01 }
    assert.equal("timeout", helpers.failure(pool:submit(tidepool.sleep, math.huge)).kind)
  end)
end)

describe("a full pool", function()
  local function full_pool(on_full, gate)
    local pool = tidepool.new { max_workers = 1, queue_limit = 2, on_full = on_full }
    return pool, fill(pool, gate, 3)
  end

  it("blocks a submitter until there is room #needs_pool_in_task", function()
    local gate <close> = helpers.gate()
    local pool = full_pool("block", gate)
    local outside <close> = tidepool.new()
    local blocked = outside:submit(function() return pool:submit(math.abs, -4):get() end)
    assert.is_false(blocked:wait(0.05))
    has_counts(pool, { submitted = 3 })
    gate.open()
    assert.equal(4, blocked:get())
  end)

  for name, change in pairs {
    shutdown = function(pool) pool:shutdown() end,
    ["a change to reject"] = function(pool) pool:configure { on_full = "reject" } end,
  } do
    it("wakes a blocked submitter with `rejected` at " .. name .. " #needs_pool_in_task", function()
      local gate <close> = helpers.gate()
      local pool = full_pool("block", gate)
      local outside <close> = tidepool.new()
      local blocked = outside:submit(function() pool:submit(nothing) end)
      assert.is_false(blocked:wait(0.05))
      change(pool)
      assert.equal("rejected", helpers.failure(blocked).kind)
    end)
  end

  it("runs the task on the caller's thread, in its own state #needs_one_process", function()
    local gate <close> = helpers.gate()
    local pool = full_pool("caller", gate)
    local calls = 0
    local function thread()
      calls = calls + 1
      return io.open("/proc/thread-self/stat"):read "n"
    end
    local here, future = thread(), pool:submit(thread)
    assert.equal("done", future:status())
    assert.same({ here, 1 }, { future:get(), calls })
  end)

  it("times out a task that the caller runs", function()
    local gate <close> = helpers.gate()
    local pool = full_pool("caller", gate)
    local future = pool:with({ timeout = 0.02 }):submit(function()
      repeat
      until false
    end)
    assert.equal("timeout", helpers.failure(future).kind)
  end)

  for on_full, dropped in pairs { drop_oldest = 2, drop_new = 4 } do
    it("fails the right future as `rejected` under " .. on_full, function()
      local gate <close> = helpers.gate()
      local pool, futures = full_pool(on_full, gate)
      futures[4] = pool:submit(gate.pass, 4)
      assert.equal("rejected", helpers.failure(table.remove(futures, dropped)).kind)
      gate.open()
      assert.equal(3, #tidepool.all(futures))
      has_counts(pool, { submitted = 4, completed = 3, failed = 1, rejected = 1 })
    end)
  end
end)
