local helpers = require "spec.helpers"
local probe = require "probe"
local tidepool = require "tidepool"
local failure, contains, has_counts = helpers.failure, helpers.contains, helpers.has_counts

local function on_close(handler) return setmetatable({}, { __close = handler }) end

-- Each calls `spin`, which announces itself and never returns.
local endless = {
  ["a plain loop"] = function(spin) spin() end,
  ["a retrying pcall"] = function(spin)
    while true do
      pcall(pcall, spin)
    end
  end,
  ["an xpcall with an endless handler"] = function(spin) xpcall(spin, spin) end,
  ["an xpcall handler"] = function(spin) xpcall(error, spin) end,
  ["an older coroutine"] = function(spin)
    local older = coroutine.create(function() spin(coroutine.yield()) end)
    coroutine.resume(older)
    while true do
      coroutine.resume(older)
    end
  end,
  ["nested coroutines"] = function(spin)
    local function nest(depth)
      local _ <close> = on_close(spin)
      return depth == 0 and spin() or coroutine.wrap(nest)(depth - 1)
    end
    nest(12)
  end,
  ["a __close handler"] = function(spin) local _ <close> = on_close(spin) end,
  ["a loop and then its __close handler"] = function(spin)
    local _ <close> = on_close(function()
      while true do
        pcall(spin)
      end
    end)
    spin()
  end,
  ["a handler that coroutine.close runs"] = function(spin)
    local suspended = coroutine.create(function()
      local _ <close> = on_close(spin)
      coroutine.yield()
    end)
    coroutine.resume(suspended)
    coroutine.close(suspended)
  end,
  ["a loop that clears hooks"] = function(spin)
    while true do
      pcall(spin, debug.sethook)
    end
  end,
  ["a comparison in table.sort"] = function(spin)
    coroutine.wrap(table.sort)({ 1, 2, 3 }, function() spin() end)
  end,
  ["a reader that load swallows errors from"] = function(spin)
    while true do
      load(spin)
    end
  end,
  ["a __transfer that a pcall retries"] = function(spin)
    local channel, object =
      tidepool.channel(), setmetatable({}, { __transfer = function() spin() end })
    while true do
      pcall(channel.send, channel, object)
    end
  end,
  ["an error's __tostring"] = function(spin)
    error(setmetatable({}, { __tostring = function() spin() end }))
  end,
}

describe("a cancel", function()
  local pool, started
  before_each(function()
    pool, started = tidepool.single(), tidepool.channel()
  end)
  after_each(function() pool:close() end)

  local function cancel_once_started(future)
    assert(started:receive(60))
    assert.is_true(future:cancel())
    assert.is_false(future:cancel())
    local err = failure(future)
    assert.same({ "cancelled", "cancelled" }, { err.kind, future:status() })
    assert.equal(1, pool:submit(math.abs, -1):get(60))
    has_counts(pool, { stuck = 0, spawned = 1 })
    return err
  end

  for name, task in pairs(endless) do
    it("stops " .. name .. ", and leaves the worker usable", function()
      local announce = started
      cancel_once_started(pool:submit(task, function(each_round)
        announce:send(true)
        while true do
          if type(each_round) == "function" then each_round() end
        end
      end))
    end)
  end

  it("removes a waiting task at once", function()
    local gate <close> = helpers.gate()
    pool:submit(gate.pass)
    for _, future in ipairs { pool:submit(error), pool:after(100, error), pool:every(100, error) } do
      assert.is_true(future:cancel())
      assert.equal("cancelled", future:status())
    end
    has_counts(pool, { queued = 0, scheduled = 0, cancelled = 3 })
  end)

  local waits = {
    sleep = function() tidepool.sleep(math.huge) end,
    ["a timed sleep"] = function() tidepool.sleep(1000) end,
    get = function(busy) busy.future:get() end,
    result = function(busy) busy.future:result(1000) end,
    wait = function(busy) busy.future:wait() end,
    all = function(busy) tidepool.all { busy.future } end,
    any = function(busy) tidepool.any { busy.future } end,
    as_completed = function(busy) tidepool.as_completed { busy.future }() end,
    submit = function(busy) busy.pool:submit(print) end,
    map = function(busy) busy.pool:map(print, { 1 }) end,
    imap = function(busy) busy.roomy:imap(tidepool.sleep, { 1000 })() end,
    wait_idle = function(busy) busy.pool:wait_idle() end,
    join = function(busy) busy.pool:join() end,
    close = function(busy) busy.pool:close() end,
    send = function() tidepool.channel(0):send(1) end,
    receive = function() tidepool.channel():receive() end,
    each = function() tidepool.channel():each()() end,
    select = function() tidepool.select { tidepool.channel(), tidepool.channel() } end,
  }
  for name, wait in pairs(waits) do
    it("wakes a task from " .. name .. " #needs_pool_in_task", function()
      local full <close> = tidepool.single { queue_limit = 0 }
      local roomy <close> = tidepool.new()
      local gate <close>, announce = helpers.gate(), started
      local busy = { pool = full, roomy = roomy, future = full:submit(gate.pass) }
      local future = pool:submit(function()
        announce:send(true)
        wait(busy)
      end)
      assert.is_false(future:wait(0.02))
      cancel_once_started(future)
    end)
  end

  it("gives <close> handlers the error, and time to wait and to use pcall", function()
    local log, announce = tidepool.channel(), started
    local function guarded(name, body)
      local _ <close> = on_close(function(_, err)
        tidepool.sleep(0)
        log:send { name, err.kind, (pcall(error)) }
      end)
      body()
    end
    local err = cancel_once_started(pool:submit(guarded, "outer", function()
      pcall(coroutine.wrap(guarded), "inner", function()
        announce:send(true)
        repeat
        until false
      end)
      log:send "went on"
    end))
    assert.same(
      { { "inner", "cancelled", false }, { "outer", "cancelled", false } },
      helpers.drain(log)
    )
    contains(err.traceback, "stopping_spec.lua")
  end)

  for name, catch in pairs {
    load = function(wait) load(wait) end,
    ["rebuilding a raised value"] = function(wait)
      local other <close> = tidepool.single()
      local function fail()
        error(setmetatable({}, { __transfer = function() return wait end }))
      end
      other:imap(fail, { 1 })()
    end,
    ["a finalizer"] = function(wait)
      setmetatable({}, { __gc = function() pcall(wait) end })
      collectgarbage()
    end,
  } do
    it("is not swallowed by " .. name, function()
      local log, announce = tidepool.channel(), started
      cancel_once_started(pool:submit(function()
        catch(function()
          announce:send(true)
          tidepool.sleep(math.huge)
        end)
        log:send "went on"
      end))
      assert.same({}, helpers.drain(log))
    end)
  end

  for name, run in pairs {
    ["os.execute"] = function(command) os.execute(command) end,
    ["io.popen"] = function(command) io.popen(command):read "a" end,
  } do
    it("ends the children of " .. name, function()
      local folder <close> = helpers.folder()
      os.execute("mkfifo " .. folder "fifo")
      local future = pool:submit(run, ("trap '' TERM; sleep 1000 >%s; true"):format(folder "fifo"))
      local fifo <close> = io.open(folder "fifo")
      started:send(true)
      cancel_once_started(future)
      assert.equal("", fifo:read "a")
    end)
  end

  it("limits a command that a <close> handler runs", function()
    local announce = started
    cancel_once_started(pool:submit(function()
      local _ <close> = on_close(function() os.execute "sleep 1000" end)
      announce:send(true)
      tidepool.sleep(math.huge)
    end))
  end)

  it("ends a command whose output a <close> handler waits for", function()
    local announce = started
    local future = pool:submit(function()
      local _ <close> = on_close(function() io.popen("sleep 1000"):read "a" end)
      announce:send(true)
      tidepool.sleep(math.huge)
    end)
    assert(started:receive(60) and future:cancel())
    assert.equal(1, pool:submit(math.abs, -1):get(60))
  end)

  it("never hits the next task", function()
    local function work()
      for _ = 1, 2000 do
        type(1)
      end
      return true
    end
    for _ = 1, 1500 do
      local target, bystander = pool:submit(work), pool:submit(work)
      assert.equal(target:cancel() and "cancelled" or "done", target:wait() and target:status())
      assert.is_true(bystander:get())
    end
  end)
end)

describe("a timeout", function()
  local ON_ONE_CORE = "taskset -c $(taskset -cp $$ | sed 's/.*[ ,-]//') "

  it("counts from the start of the run, not from the submit", function()
    local pool <close> = tidepool.single()
    local gate <close> = helpers.gate()
    pool:submit(gate.pass)
    local queued = pool:with({ timeout = 0.01 }):submit(tidepool.sleep, math.huge)
    assert.is_false(queued:wait(0.05))
    gate.open()
    assert.equal("timeout", failure(queued).kind)
    local before = tidepool.now()
    local future = pool:with({ timeout = 0.05 }):submit(load "while true do end")
    contains(failure(future), "timeout: task")
    assert.is_true(tidepool.now() - before >= 0.05)
    assert.equal("failed", future:status())
  end)

  for place, task in pairs {
    ["a blocking C call"] = probe.hold,
    ["a finalizer"] = function() _G.kept = setmetatable({}, { __gc = probe.hold }) end,
  } do
    it(
      "resolves the future of a task held in "
        .. place
        .. ", and the cap holds"
        .. " #needs_stuck_worker",
      function()
        local pool <close> = tidepool.single()
        local future = pool:submit(task)
        helpers.eventually(function() return probe.counts() == 1 end)
        future:cancel()
        local next_task = pool:submit(math.abs, 1)
        contains(failure(future), "stuck")
        has_counts(pool, { stuck = 1, workers = 1, active = 0, queued = 1 })
        probe.release()
        assert.equal(1, next_task:get())
        has_counts(pool, { stuck = 0, cancelled = 1, completed = 1 })
      end
    )
  end

  it(
    "finds no thread stuck that has only waited for a processor #plain #needs_stuck_worker",
    function()
      local run = helpers.script(
        [[
      local pool, futures, runs = tidepool.new { max_workers = 300, timeout = 1, retries = 1 }, {}, tidepool.channel()
      for i = 1, 300 do futures[i] = pool:submit(function() runs:send(i) while true do end end) end
      for _, future in ipairs(futures) do
        local _, err = future:result()
        assert(err.kind == "timeout" and not err.message:find "stuck", err)
      end
      print(#runs)
    ]],
        ON_ONE_CORE .. helpers.host
      )
      assert.same({ status = 0, out = "600\n", err = "" }, run)
    end
  )

  it(
    "is patient with a blocked thread while many others wait for a processor #plain #needs_stuck_worker",
    function()
      local run = helpers.script(
        [[
      local probe = require "probe"
      local pool, begun, gate = tidepool.cached(), tidepool.channel(), tidepool.channel()
      local blocked, crowd = pool:submit(probe.hold), {}
      for i = 1, 100 do
        crowd[i] = pool:submit(function() begun:send(i) gate:receive() while true do end end)
      end
      for _ in ipairs(crowd) do begun:receive() end
      while probe.counts() == 0 do tidepool.sleep(0.001) end
      gate:close()
      blocked:cancel()
      print(blocked:wait(1.5))
      for _, future in ipairs(crowd) do future:cancel() end
      print(select(2, blocked:result()).message:match "stuck")
    ]],
        ("LUA_CPATH='%s/spec/?.so' %s"):format(helpers.build, ON_ONE_CORE .. helpers.host)
      )
      assert.same({ 0, "false\nstuck\n" }, { run.status, run.out })
    end
  )

  it("fails a slow pattern match, and the host exits without it #needs_one_process", function()
    local run = helpers.script [[
      local pool <close> = tidepool.new { timeout = 0.5, retries = 3 }
      local _, err = pool:submit(string.find, ("a"):rep(60), ("a*"):rep(30) .. "b"):result()
      print(err.kind, pool:stats().stuck)
    ]]
    assert.same({ 0, "timeout\t1\n" }, { run.status, run.out })
  end)

  it("leaves stuck workers to join, not to close #needs_stuck_worker", function()
    local pool = tidepool.single()
    local future = pool:submit(probe.hold)
    helpers.eventually(function() return probe.counts() == 1 end)
    future:cancel()
    pool:close()
    assert.is_false(pool:join(0.01))
    probe.release()
    assert.is_true(pool:join())
  end)
end)

describe("a memory limit", function()
  local LIMIT = 4 << 20
  local pool
  before_each(function() pool = tidepool.new { memory_limit = LIMIT } end)
  after_each(function() pool:close() end)

  for name, source in pairs {
    ["many small objects"] = "local list while true do list = { list } end",
    ["a growing table"] = "local list = {} while true do list[#list + 1] = 1 end",
    ["a growing string"] = "local text = 'x' while true do text = text .. text end",
    ["one huge string"] = "return #('x'):rep(1 << 30)",
    ["a last result"] = "return table.move({}, 1, 0, 1, { ('x'):rep(3 << 20), ('y'):rep(3 << 19) })",
    ["a retrying pcall"] = "local list while true do pcall(function() list = { list } end) end",
    ["a coroutine"] = "coroutine.wrap(function() local list while true do list = { list } end end)()",
    ["a stopped collector"] = "collectgarbage 'stop' local list while true do list = { list } end",
  } do
    it("stops " .. name .. ", and other tasks go on", function()
      local err = failure(pool:submit(load(source)))
      assert.equal("memory", err.kind)
      contains(err, "memory_limit is " .. LIMIT)
      assert.equal(1 << 20, #pool:submit(string.rep, "x", 1 << 20):get())
    end)
  end

  it("counts live data, not garbage, and keeps a debugger's hook", function()
    local kept, hooked = pool
      :submit(function()
        collectgarbage "stop"
        local live = ("x"):rep(LIMIT // 2)
        debug.sethook(type, "", 1e6)
        for i = 1, 200 do
          local _ = { ("y"):rep(LIMIT // 8), table.concat { i, live:sub(1, 1e5) } }
        end
        return #live, debug.gethook() == type
      end)
      :get()
    assert.same({ LIMIT // 2, true }, { kept, hooked })
  end)
end)
