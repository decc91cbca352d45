local helpers = require "spec.helpers"

-- In a process of its own, since luv's answer to a failed callback is to exit.
for name, interpreter in pairs(helpers.interpreters) do
  local function outcome(loop, ending, options)
    local source = [[
      local pool <close>, started = tidepool.single(), tidepool.channel()
      local future = pool:with { %s }:submit(function()
        local uv = require "luv"
        local function every(milliseconds, callback) uv.new_timer():start(0, milliseconds, callback) end
        %s
        uv.run()
      end)
      %s
      local _, err = future:result()
      print(err.kind, pool:submit(math.abs, -1):get(), pool:stats().stuck)
      print(type(err.value) == "table" and err.value.code, err.traceback)
    ]]
    local run = helpers.script(source:format(options or "", loop, ending or ""), interpreter)
    assert.same({ 0, "" }, { run.status, run.err })
    return run.out
  end
  local CANCEL = "started:receive() future:cancel()"

  describe("a task in uv.run(), in " .. name .. ",", function()
    for doing, loop in pairs {
      ["asleep"] = "every(1e6, function() started:send(true) end)",
      ["between callbacks"] = "every(1, function() started:send(true) end)",
      ["in a callback"] = "every(1, function() started:send(true) while true do end end)",
      ["in a coroutine"] = "every(1e6, function() started:send(true) end) coroutine.wrap(uv.run)()",
    } do
      it("is cancelled or timed out alone while " .. doing, function()
        assert.matches("^cancelled\t1\t0\n", outcome(loop, CANCEL))
        assert.matches("^timeout\t1\t0\n", outcome(loop, nil, "timeout = 0.05"))
      end)
    end

    it("fails alone, with the error, when a callback raises", function()
      local out = outcome "every(1, function() error { code = 7 } end)"
      assert.matches("^error\t1\t0\n7\t.*job.lua:5", out)
    end)

    it("runs none of the callbacks that are due after one that was stopped", function()
      local late = " for _ = 1, 3 do every(1e6, function() print 'late' end) end"
      assert.matches("^error\t", outcome("every(1e6, function() error 'first' end)" .. late))
      local loop = "every(1e6, function() started:send(true) while true do end end)"
      assert.matches("^cancelled\t", outcome(loop .. late, CANCEL))
    end)

    it("fails alone when a callback passes the memory limit", function()
      local loop = "every(1, function() return ('x'):rep(1 << 26) end)"
      assert.matches("^memory\t1\t0\n", outcome(loop, nil, "memory_limit = 1 << 22"))
    end)
  end)
end

describe("a stop in luv", function()
  it("lets a <close> handler's callbacks run", function()
    local run = helpers.script [[
      local pool <close>, started = tidepool.single(), tidepool.channel()
      local future = pool:submit(function()
        local uv = require "luv"
        uv.new_timer():start(1e6, 0, print)
        local _ <close> = setmetatable({}, { __close = function() uv.walk(function() print "seen" end) end })
        started:send(true)
        tidepool.channel():receive()
      end)
      assert(started:receive() and future:cancel() and future:wait())
    ]]
    assert.same({ 0, "seen\n" }, { run.status, run.out })
  end)

  it("lets a <close> handler run the loop, for as long as handlers have", function()
    local run = helpers.script [[
      local pool <close>, started = tidepool.single(), tidepool.channel()
      local future = pool:submit(function()
        local uv = require "luv"
        uv.new_timer():start(1e6, 0, print)
        local _ <close> = setmetatable({}, { __close = function()
          uv.new_timer():close(function() print "closed" end)
          uv.run()
        end })
        started:send(true)
        tidepool.channel():receive()
      end)
      assert(started:receive() and future:cancel() and future:wait() and pool:stats().stuck == 0)
    ]]
    assert.same({ 0, "closed\n" }, { run.status, run.out })
  end)

  it("runs no close callback after one that has failed", function()
    local run = helpers.script [[
      local pool <close> = tidepool.single()
      print((pool:submit(function()
        local uv = require "luv"
        for _ = 1, 3 do uv.new_timer():close(function() print "ran" error "failed" end) end
        uv.run()
      end):result()))
    ]]
    assert.same({ 0, "ran\nfalse\n" }, { run.status, run.out })
  end)

  it("ends a chain of requests", function()
    local run = helpers.script [[
      local pool <close>, started = tidepool.single(), tidepool.channel()
      for _ = 1, 10 do
        local future = pool:submit(function()
          local uv = require "luv"
          local file = assert(uv.fs_open("/dev/zero", "r", 0))
          local function again() uv.fs_read(file, 4096, again) end
          again()
          started:send(true)
          uv.run()
        end)
        assert(started:receive() and future:cancel() and future:wait() and pool:stats().stuck == 0)
      end
    ]]
    assert.same({ 0, "" }, { run.status, run.err })
  end)

  it("ends what uv.spawn has started, and what that has, but not what is detached", function()
    local run = helpers.script [[
      local pool <close>, started = tidepool.single(), tidepool.channel()
      local future = pool:submit(function()
        local uv = require "luv"
        local _, daemon = uv.spawn("sleep", { args = { "1000" }, detached = true })
        local output = uv.new_pipe()
        local _, shell = uv.spawn("sh", { args = { "-c", "sleep 1000 & echo $!; wait" }, stdio = { nil, output } }, print)
        output:read_start(function(_, line) started:send { daemon, shell, tonumber(line) } end)
        uv.run()
      end)
      local function lives(id)
        local file <close> = io.open(("/proc/%d/stat"):format(id))
        return file and (file:read "a" or ""):find "%) [^Z]" ~= nil
      end
      local ids = started:receive()
      assert(future:cancel() and future:wait())
      while lives(ids[2]) or lives(ids[3]) do tidepool.sleep(0.001) end
      print(lives(ids[1]), require("probe").signal(9, ids[1]))
    ]]
    assert.same({ 0, "true\ttrue\n" }, { run.status, run.out })
  end)
end)
