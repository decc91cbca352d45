local helpers = require "spec.helpers"
local tidepool = require "tidepool"

describe("retries", function()
  it("wait no longer than max_retry_delay", function()
    local pool <close> = tidepool.new { retries = 30, retry_delay = 1000, max_retry_delay = 1e-4 }
    local tries = tidepool.store()
    assert.is_true(pool:submit(function() return assert(tries:add "n" == 31) end):get(60))
  end)

  it("are brought forward at random by retry_jitter, by no more than that fraction", function()
    local pool <close> = tidepool.new { retries = 1, retry_delay = 20, retry_jitter = 1 }
    local began = tidepool.now()
    local halved = pool:with { retry_delay = 0.1, retry_jitter = 0.5 }
    helpers.failure(halved:submit(error))
    assert.is_true(tidepool.now() - began >= 0.05)
    local tries, futures = tidepool.store(), {}
    for id = 1, 1000 do
      futures[id] = pool:submit(function() assert(tries:add(id) == 2) end)
    end
    tidepool.any(futures)
    assert.is_true(pool:stats().cancelled > 0)
    helpers.refuses("from 0 to 1", pool.with, pool, { retry_jitter = 1.5 })
  end)

  it("end when retry_if says so, which sees each error in a state of its own", function()
    local seen, tries = tidepool.channel(), tidepool.store()
    local function is_temporary(err)
      seen:send { err.kind, err.name, rawget(_G, "mark") }
      return err.kind == "timeout" or err.value.status == 503
    end
    local pool <close> =
      tidepool.single { retries = 9, retry_if = is_temporary, reuse_state = true }
    local future = pool:with({ name = "get", timeout = 0.2 }):submit(function()
      _G.mark = true
      local try = tries:add "n"
      if try == 1 then tidepool.sleep(1000) end
      error { status = try == 2 and 503 or 404 }
    end)
    assert.equal(404, helpers.failure(future).value.status)
    local expected = { { "timeout", "get" }, { "error", "get" }, { "error", "get" } }
    assert.same(expected, helpers.drain(seen))
    helpers.failure(pool:with({ retry_if = function() end }):submit(error))
    assert.equal(0, #seen)
  end)

  it("keep their key, and can be cancelled, while retry_if runs", function()
    local gate <close>, pool = helpers.gate(), tidepool.new()
    local first = pool:with({ retries = 1, retry_if = gate.pass, key = 1 }):submit(error)
    local second = pool:with({ key = 1 }):submit(math.abs, -1)
    gate.await_arrivals(1)
    assert.same({ "scheduled", "queued" }, { first:status(), second:status() })
    assert.is_false(pool:wait_idle(0))
    assert.is_true(first:cancel())
    assert.equal(1, second:get())
    local asked = tidepool.channel()
    local third = pool:with({ retries = 1, retry_if = function() asked:send(1) end }):submit(error)
    helpers.eventually(function() return third:status() == "scheduled" end)
    third:cancel()
    gate.open()
    assert.is_true(pool:close())
    assert.equal(0, #asked)
  end)

  it("end, with both errors on stderr, if retry_if raises", function()
    local run = helpers.script [[
      local pool = tidepool.new { retries = 5, retry_if = function() error "broken filter" end }
      print(select(2, pool:submit(error, "first", 0):result()))
    ]]
    assert.equal("first\n", run.out)
    assert.matches("retry_if failed: .*broken filter.*failed: first", run.err)
  end)
end)

describe("every", function()
  it("goes on under keep_going, and reports each failure", function()
    local run = helpers.script [[
      local pool, runs, fourth = tidepool.new(), tidepool.store(), tidepool.channel()
      pool:with({ keep_going = true, name = "sweep", timeout = 0.2 }):every(0.001, function()
        local run = runs:add "n"
        if run == 1 then tidepool.sleep(1000) end
        if run <= 3 then error("run " .. run, 0) end
        fourth:send(true)
      end)
      fourth:receive()
    ]]
    assert.same({ 0, 3 }, { run.status, helpers.count(run.err, "goes on: task 'sweep'") })
    assert.matches("past its timeout.*run 2.*run 3", run.err)
  end)

  it("reports the failure that ends it at once, and only once", function()
    local run = helpers.script [[
      local pool = tidepool.new()
      local future = pool:every(0.001, error, "tick", 0)
      repeat tidepool.sleep(0.001) until future:status() == "failed"
      pool:close()
      io.stderr:write "later\n"
    ]]
    assert.matches("^tidepool: a repeating task has ended: .*tick.*later\n$", run.err)
    assert.same({ 1, 1 }, { run.status, helpers.count(run.err, "tick") })
  end)

  it("leaves that failure to someone who waits for it", function()
    local run = helpers.script [[
      local pool, inbox, go = tidepool.new(), tidepool.inbox(), tidepool.channel()
      local future = inbox:add(pool:every(0.001, function() error(go:receive(), 0) end))
      go:send "tick"
      print(select(2, future:result()))
    ]]
    assert.same({ status = 0, out = "tick\n", err = "" }, run)
  end)
end)

describe("on_error", function()
  it("is called once for each failed task or run, in order, and close waits for it", function()
    local log = tidepool.channel()
    local function note(err) log:send(("%s %s %s"):format(err.name, err.kind, err.index)) end
    local pool = tidepool.single { on_error = note, retries = 1 }
    local function named(name) return pool:with { name = name } end
    local input = named("a"):after(0.01, error)
    named("b"):when({ input }, print):wait()
    assert.equal("a error nil", log:receive(60))
    named("c"):after(1000, print):cancel()
    named("d"):with({ timeout = 0.001 }):submit(tidepool.sleep, 1000):wait()
    assert.same({ "b error 1", "d timeout nil" }, { log:receive(60), (log:receive(60)) })
    local repeating = named("e"):with({ keep_going = true }):every(0.001, error)
    assert.same({ "e error nil", "e error nil" }, { log:receive(60), (log:receive(60)) })
    repeating:cancel()
    for _ in named("f"):imap(function() return nil, "no" end, helpers.range(50)) do
    end
    pool:close()
    assert.equal(50, helpers.count(table.concat(helpers.drain(log)), "f error"))
  end)

  it("counts as reading, and runs despite a sandbox, a broken init or a failing script", function()
    local source = [[
      local function note(err) io.write(err.message, "\n") end
      local broken = tidepool.new { on_error = note, init = function() error("init", 0) end }
      broken:submit(print)
      broken:close()
      local pool <close> = tidepool.new { on_error = note, sandbox = true, isolation = os.getenv "ISOLATION" or "state" }
      local future = pool:submit(error, "task", 0)
    ]]
    assert.same({ status = 0, out = "init\ntask\n", err = "" }, helpers.script(source))
    assert.equal("init\ntask\n", helpers.script(source .. "future:get()").out)
  end)

  it("sends both errors to stderr if it raises, and stays out of the statistics", function()
    local source = [[
      tidepool.new({ on_error = function() error("second", 0) end }):submit(error, "first", 0)
    ]]
    local run = helpers.script(source, helpers.host .. " --stats")
    assert.matches("on_error failed: second.*failed: first", run.err)
    assert.same({ 1, 1 }, { run.status, helpers.count(run.err, "first") })
    assert.equal(1, helpers.count(run.err, "submitted"))
  end)

  it("must be able to travel", function()
    local thread = coroutine.create(print)
    local err = helpers.raised(tidepool.new, { on_error = function() return thread end })
    assert.equal("transfer", err.kind)
    helpers.contains(err, "on_error")
  end)
end)
