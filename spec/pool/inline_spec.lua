local helpers = require "spec.helpers"
local shapes = require "shapes"
local tidepool = require "tidepool"

local function inline(options)
  options = options or {}
  options.isolation = "none"
  return tidepool.new(options)
end

describe('isolation = "none" #needs_own_executor', function()
  it("runs a task at once in this state, where stubs and spies see it", function()
    local pool <close>, count = inline(), 0
    local unit = stub(shapes, "unit", "stubbed")
    finally(function() unit:revert() end)
    local future = pool:submit(function(step)
      count = count + step
      return shapes.unit(step), nil
    end, 2)
    assert.same({ "done", 2 }, { future:status(), count })
    assert.same({ "stubbed", n = 2 }, table.pack(future:get()))
    assert.same({ "stubbed" }, pool:map(shapes.unit, { 7 }))
    assert.stub(unit).was_called_with(7)
    helpers.has_counts(pool, { submitted = 2, completed = 2, spawned = 0 })
    assert.equal("none", pool:options().isolation)
  end)

  it("gives outcomes as usual: copies, the script's classes, and error tables", function()
    local pool <close>, Class = inline(), { __len = rawlen }
    local object = setmetatable({ 1 }, Class)
    local back = pool:submit(function() return object end):get()
    assert.is_true(back ~= object and getmetatable(back) == Class)
    local err = helpers.failure(pool:submit(function() error(object) end))
    assert.is_true(err.kind == "error" and getmetatable(err.value) == Class)
    helpers.contains(err.traceback, "inline_spec.lua")
    assert.equal("transfer", helpers.failure(pool:submit(coroutine.create, print)).kind)
    assert.same(
      { 1, 2 },
      tidepool.all { pool:submit(math.abs, 1), tidepool.single():submit(math.abs, 2) }
    )
  end)

  it("skips delays, enforces no limit, and refuses every and sandbox", function()
    local pool <close> = inline { timeout = 1e-9, memory_limit = 1, rate = 1e-9, retry_delay = 1e9 }
    local tries = 0
    local future = pool:with({ retries = 2, key = "k" }):after(1e9, function()
      tries = tries + 1
      return assert(tries == 3 and #("x"):rep(1e6))
    end)
    assert.equal(1e6, future:get(0))
    helpers.refuses("every cannot work", pool.every, pool, 1, print)
    helpers.refuses("delay must be", pool.after, pool, 0 / 0, print)
    helpers.refuses("'sandbox' cannot work", inline, { sandbox = true })
    helpers.refuses("option 'isolation' must be one of", tidepool.new, { isolation = "off" })
    pool:shutdown()
    assert.equal("rejected", helpers.raised(pool.submit, pool, print).kind)
  end)

  it("runs maps, subtasks and when #needs_pool_in_task", function()
    local pool <close>, ran = inline(), {}
    local function parse(word)
      ran[#ran + 1] = word
      return tonumber(word), "not a number"
    end
    local err = helpers.raised(pool.map, pool, parse, { "1", "x", "3" })
    assert.same({ 2, "not a number", { "1", "x" } }, { err.index, err.message, ran })
    local outcomes = {}
    for index, ok in pool:imap(parse, ("1 x 3"):gmatch "%S+") do
      outcomes[index] = ok
    end
    assert.same({ true, false, true }, outcomes)
    local inputs = { tidepool.single():after(0.001, math.abs, 1), pool:submit(function() end) }
    assert.same({ 1, nil, 3, n = 3 }, pool:when(inputs, table.pack, 3):get(0))
    inputs[3] = pool:submit(function() pool:submit(error, { 9 }):get() end)
    err = helpers.failure(pool:when(inputs, print))
    assert.same({ 3, { 9 } }, { err.index, err.value })
  end)

  it("calls init once, and retry_if and on_error, all in this state", function()
    local inits, on_error, retry_if = 0, spy.new(type), spy.new(function() return false end)
    local function init() inits = inits + 1 end
    local pool <close> =
      inline { init = init, on_error = on_error, retry_if = retry_if, retries = 5 }
    pool:submit(type, 1)
    pool:with({ name = "job" }):submit(error, "failed", 0)
    assert.equal(1, inits)
    assert.spy(retry_if).was_called(1)
    local err = on_error.calls[1].vals[1]
    assert.same({ 1, "job", "failed" }, { #on_error.calls, err.name, err.message })
  end)

  it("treats a task's use of its own pool as a worker's", function()
    local pool <close> = inline()
    helpers.contains(helpers.failure(pool:submit(pool.close, pool)), "its own pool")
    local future = pool:submit(function()
      pool:shutdown()
      return pool:submit(math.abs, -1):get()
    end)
    assert.equal(1, future:get())
  end)

  for name, interpreter in pairs(helpers.interpreters) do
    it("leaves Ctrl-C to the script, in " .. name, function()
      local source = [[
        tidepool.new({ isolation = "none", retries = 1 }):submit(function()
          print "once"
          require("probe").signal(2)
          tidepool.sleep(1000)
        end)
        print "never"
      ]]
      assert.equal("once\n", helpers.script(source, interpreter).out)
    end)
  end

  it("reports an unread failure, and lets a task end the process", function()
    local run = helpers.script [[
      local pool = tidepool.new { isolation = "none" }
      pool:submit(error, "unseen")
      pool:submit(os.exit, 0)
    ]]
    assert.equal(1, run.status)
    helpers.contains(run.err, "unseen")
  end)
end)
