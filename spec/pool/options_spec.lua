local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local refuses = helpers.refuses

describe("options", function()
  it("have the documented defaults #needs_one_process", function()
    local pool <close> = tidepool.new()
    local options = pool:options()
    assert.matches("^pool%-%d+$", options.name)
    options.name = nil
    assert.same({
      min_workers = 0,
      max_workers = math.max(2, tidepool.cpus()),
      keep_alive = 60,
      growth = "idle_first",
      queue_limit = math.huge,
      on_full = "block",
      reuse_state = false,
      sandbox = false,
      timeout = math.huge,
      memory_limit = math.huge,
      priority = 0,
      retries = 0,
      retry_delay = 0,
      isolation = "state",
      rate = math.huge,
      max_tasks = math.huge,
      max_retry_delay = math.huge,
      retry_jitter = 0,
    }, options)
  end)

  it("read back as given, and make a like pool", function()
    local given = {
      name = "é x",
      keep_alive = 0.1,
      max_workers = math.huge,
      priority = -3,
      retries = math.huge,
    }
    local pool <close> = tidepool.new(given)
    local copy <close> = tidepool.new(pool:options())
    for name, value in pairs(given) do
      assert.equal(value, copy:options()[name])
    end
    assert.equal("tidepool.pool: é x", tostring(pool))
  end)

  it("raise the default cap to a larger minimum", function()
    local pool <close> = tidepool.new { min_workers = 999 }
    assert.equal(999, pool:options().max_workers)
  end)

  it("name an unknown option, and the nearest known one", function()
    for typed, meant in pairs {
      max_worker = "max_workers",
      keepAlive = "keep_alive",
      max = "max_workers",
      threads = "max_workers",
      retry = "retries",
    } do
      refuses(
        ("'%s' for tidepool.new; did you mean '%s'"):format(typed, meant),
        tidepool.new,
        { [typed] = 1 }
      )
    end
    local pool <close> = tidepool.new()
    refuses("did you mean 'timeout'", pool.with, pool, { timeuot = 1 })
    refuses("'window' is for pool:with", tidepool.new, { window = 1 })
    refuses("named options", tidepool.new, { 4 })
    refuses("table of options", tidepool.new, 4)
  end)

  it("are not mistaken for the object of a call with the wrong punctuation", function()
    local pool <close> = tidepool.new()
    refuses("call it with a dot", function() tidepool:new {} end)
    refuses(
      "'submit' is a method of a tidepool.pool: call it with a colon",
      function() pool.submit(print) end
    )
  end)

  it("name the option that has a bad value, at the script's line", function()
    local bad = {
      name = { 1, "a\0" },
      min_workers = { -1, 1.5, math.huge, "1" },
      max_workers = { 0, 0 / 0, true },
      keep_alive = { 0 / 0, "1" },
      growth = { "fast", 1 },
      queue_limit = { -1 },
      on_full = { "drop" },
      init = { "x" },
      sandbox = { 1 },
      timeout = { 0, -1, 0 / 0 },
      memory_limit = { 0, 0.5 },
      priority = { 0.5, math.huge },
      retries = { -1 },
      retry_delay = { -1 },
    }
    for name, values in pairs(bad) do
      for _, value in ipairs(values) do
        local err = helpers.raised(function() tidepool.new { [name] = value } end)
        assert.matches("^spec/pool/options_spec.lua:%d+: option '" .. name .. "' must be", err)
      end
    end
  end)

  it("come with presets", function()
    local function sizes(pool)
      local options = pool:options()
      pool:close()
      return { options.min_workers, options.max_workers, options.queue_limit, options.keep_alive }
    end
    assert.same({ 0, 1, math.huge, 60 }, sizes(tidepool.single()))
    assert.same({ 3, 3, 7, 60 }, sizes(tidepool.fixed(3, { queue_limit = 7 })))
    assert.same({ 0, math.huge, 0, 60 }, sizes(tidepool.cached()))
    refuses("tidepool.fixed takes a number", tidepool.fixed)
    refuses("tidepool.fixed takes a number", tidepool.fixed, 0)
  end)

  it("run a single pool's tasks one at a time, in order", function()
    local pool <close>, log = tidepool.single(), tidepool.channel()
    for i = 1, 200 do
      pool:submit(function() log:send(i) end)
    end
    pool:wait_idle()
    assert.same(helpers.range(200), helpers.drain(log))
  end)
end)

describe("a view", function()
  it("adds to the options of the view it came from, and is the same pool", function()
    local pool <close> = tidepool.new()
    local view = pool:with({ name = "slow" }):with { timeout = 0.01 }
    helpers.contains(helpers.failure(view:submit(tidepool.sleep, math.huge)), "'slow'")
    assert.same(pool:stats(), view:stats())
    refuses("call it with a colon", view.submit, print)
  end)

  it("travels to a task, and closes its pool #needs_pool_in_task", function()
    local pool = tidepool.new()
    do
      local view <close> = pool:with { timeout = 0.01 }
      local future = pool:submit(function() view:submit(tidepool.sleep, math.huge):get() end)
      assert.equal("timeout", helpers.failure(future).kind)
    end
    assert.is_true(pool:join(0))
  end)
end)

describe("times", function()
  it("refuse NaN and text, and take math.huge", function()
    local pool <close> = tidepool.new()
    local done, channel = pool:submit(math.abs, 1), tidepool.channel()
    for _, time in ipairs { 0 / 0, "1" } do
      refuses("seconds", tidepool.sleep, time)
      refuses("timeout", done.get, done, time)
      refuses("timeout", channel.receive, channel, time)
      refuses("timeout", tidepool.all, { done }, time)
      refuses("delay", pool.after, pool, time, print)
      refuses("period", pool.every, pool, time, print)
    end
    refuses("period", pool.every, pool, 0, print)
    assert.equal(1, done:get(math.huge))
    for _, never in ipairs { pool:every(math.huge, error), pool:after(1e300, error) } do
      assert.is_false(never:wait(0.01))
      assert.equal("scheduled", never:status())
      assert.is_true(never:cancel())
    end
  end)

  it("never end a wait early", function()
    local channel = tidepool.channel()
    for _, wait in ipairs { tidepool.sleep, function(time) channel:receive(time) end } do
      for _, time in ipairs { 1e-5, 0.0011, 0.02 } do
        local before = tidepool.now()
        wait(time)
        assert.is_true(tidepool.now() - before >= time - 1e-9)
      end
    end
  end)
end)

describe("the module", function()
  it(
    "counts the processors that it may use",
    function()
      assert.equal(
        "1\n",
        helpers.script("print(tidepool.cpus())", "taskset -c 0 " .. helpers.host).out
      )
    end
  )

  it("is the same in a task", function()
    local function names()
      local found = {}
      for name, value in pairs(require "tidepool") do
        found[name] = type(value) == "string" and value or type(value)
      end
      return found
    end
    local pool <close> = tidepool.new()
    assert.same(names(), pool:submit(names):get())
    assert.matches("^tidepool %d+%.%d+%.%d+$", tidepool._VERSION)
  end)
end)
