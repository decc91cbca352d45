local helpers = require "spec.helpers"
local tidepool = require "tidepool"

local function increment(x) return x + 1 end

describe("pool:when", function()
  it("calls with each first result in order, then its own arguments", function()
    local pool <close>, other = tidepool.new(), tidepool.new()
    local inputs = {
      pool:submit(function() return "a", "dropped" end),
      other:submit(function() end),
      other:after(0.001, function() return { 3 } end),
    }
    assert.same({ "a", nil, { 3 }, "x", n = 4 }, pool:when(inputs, table.pack, "x"):get())
    assert.equal(2, pool:when({}, increment, 1):get())
    assert.equal(
      6,
      pool:when({ inputs[3], inputs[3] }, function(a, b) return a[1] + b[1] end):get()
    )
  end)

  it("is scheduled, with no worker and none of its timeout, until its inputs succeed", function()
    local source <close>, pool = tidepool.single(), tidepool.single { timeout = 0.5 }
    local gate <close> = helpers.gate()
    local future = pool:when({ source:submit(gate.pass, 1) }, increment)
    assert.is_false(future:wait(0.6))
    assert.equal("scheduled", future:status())
    helpers.has_counts(pool, { scheduled = 1, workers = 0, queued = 0 })
    gate.open()
    assert.equal(2, future:get())
  end)

  it("fails as an input did, at once and without running, and cancels no other", function()
    local pool <close> = tidepool.new { max_workers = 2 }
    local gate <close>, ran = helpers.gate(), tidepool.channel()
    local slow = pool:submit(gate.pass, 1)
    local future = pool:when({ slow, pool:submit(error, { code = 7 }) }, function() ran:send(1) end)
    local err = helpers.failure(future)
    assert.same({ "error", { code = 7 }, 2 }, { err.kind, err.value, err.index })
    assert.equal(1, helpers.failure(pool:when({ future }, increment)).index)
    gate.open()
    assert.same({ 1, 0, "failed" }, { slow:get(), #ran, future:status() })
  end)

  it("is cancelled with an input, and leaves its inputs alone when it is cancelled", function()
    local pool <close> = tidepool.new()
    local input = pool:after(1000, increment, 1)
    local first, second = pool:when({ input }, increment), pool:when({ input }, increment)
    assert.is_true(first:cancel())
    assert.equal("scheduled", input:status())
    input:cancel()
    local err = helpers.failure(second)
    assert.same({ "cancelled", "cancelled", 1 }, { second:status(), err.kind, err.index })
    helpers.has_counts(pool, { cancelled = 3, failed = 0, scheduled = 0 })
  end)

  it("reports a failure once however many wait on it, and not at all if one is read", function()
    local source = [[
      local pool = tidepool.new()
      local last = pool:submit(error, "the root", 0)
      for _ = 1, 5 do pool:when({ last }, print); last = pool:when({ last }, print) end
    ]]
    local run = helpers.script(source)
    assert.same({ 1, 1 }, { run.status, helpers.count(run.err, "the root") })
    assert.same({ status = 0, out = "", err = "" }, helpers.script(source .. "last:result()"))
  end)

  it("runs, fails and frees a long chain without recursion", function()
    local pool <close> = tidepool.new()
    for _, fails in ipairs { false, true } do
      local start = tidepool.channel()
      local last = pool:submit(function() return assert(start:receive()) end)
      for _ = 1, helpers.is_sanitized and 3000 or 100000 do
        last = pool:when({ last }, increment)
      end
      start:send(not fails and 0)
      assert.is_true(pool:wait_idle())
      assert.equal(fails and "failed" or "done", last:status())
      assert.equal(not fails, (last:result()))
    end
  end)

  it("takes any number of inputs, unless the function could not", function()
    local pool <close> = tidepool.new()
    local one, inputs = pool:submit(increment, 0), {}
    for i = 1, 500000 do
      inputs[i] = one
    end
    assert.equal(2, pool:when(inputs, increment):get())
    helpers.refuses("more than 499000 results", pool.when, pool, inputs, print)
  end)

  it("makes progress inside a task of a pool with one worker #needs_pool_in_task", function()
    local pool <close> = tidepool.single()
    local function chain(wait)
      local last = pool:submit(increment, 0)
      for _ = 1, 500 do
        last = pool:when({ pool:after(0, increment, 0), last }, function(a, b) return a + b end)
      end
      return wait(last)
    end
    assert.equal(501, pool:submit(chain, function(last) return last:get() end):get(60))
    assert.equal(501, pool:submit(chain, function(last) return tidepool.any { last } end):get(60))
  end)

  it(
    "lets such a task run any input that is free, whenever it becomes so #needs_pool_in_task",
    function()
      local pool <close>, other = tidepool.single(), tidepool.cached()
      local future = pool:submit(function()
        local first, second = tidepool.channel(), tidepool.channel()
        local listener = other:submit(function() return first:receive() end)
        pool:when({ listener, pool:submit(function() first:send(1) end) }, increment):get()
        local never = pool:when({ other:submit(function() second:receive() end) }, increment)
        local _ <close> = second
        return tidepool.any { never, pool:when({ pool:after(0.01, increment, 0) }, increment) }
      end)
      assert.equal(2, future:get(60))
    end
  )

  it("is spared at the script's end if cancelling another task frees its input", function()
    local folder <close> = helpers.folder()
    -- A full pipe holds up the first pool's warning until the second pool's task has started.
    local command = [[sh -c 'mkfifo $0; exec 3>&1
      { head -c 1000000 /dev/zero & "$@" 2>&1 >&3; } | { cat $0; cat >/dev/null; }' %s %s]]
    local run = helpers.script(
      [[
      local source, pool, never = tidepool.single(), tidepool.new(), tidepool.channel()
      local started = arg[1]
      source:submit(function() never:receive() end)
      pool:when({ source:submit(tostring, "freed") }, function(word)
        io.open(started, "w"):close()
        tidepool.sleep(0.05)
        print(word)
      end)
    ]],
      command:format(folder "started", helpers.host),
      folder "started"
    )
    assert.equal("freed\n", run.out)
  end)

  it("still runs after a shutdown, and is refused once there has been one", function()
    local pool <close> = tidepool.new()
    local gate <close> = helpers.gate()
    local input = pool:submit(gate.pass, 1)
    local future = pool:when({ input }, increment)
    pool:shutdown()
    assert.equal("rejected", helpers.raised(pool.when, pool, { input }, increment).kind)
    gate.open()
    assert.equal(2, future:get())
  end)

  it("is cancelled at a close if nothing can end its input", function()
    local run = helpers.script [[
      local source, pool, never = tidepool.new(), tidepool.new(), tidepool.channel()
      local future = pool:when({ source:submit(function() never:receive() end) }, print)
      print(pool:close(), future:status())
      never:close()
    ]]
    assert.equal("false\tcancelled\n", run.out)
    helpers.contains(run.err, "the tasks that they wait for cannot end")
  end)

  it("names what is wrong with its arguments", function()
    local pool <close> = tidepool.new()
    local future = pool:submit(type, 1)
    helpers.refuses("list of futures (got userdata)", pool.when, pool, future, print)
    helpers.refuses("[2] is a number", pool.when, pool, { future, 1 }, print)
    helpers.refuses("[2] is a nil", pool.when, pool, { future, nil, future }, print)
    helpers.refuses("has the key 'a'", pool.when, pool, { a = future }, print)
    helpers.refuses("a task must be a function", pool.when, pool, { future })
  end)
end)
