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

    it("fails alone when a callback passes the memory limit", function()
      local loop = "every(1, function() return ('x'):rep(1 << 26) end)"
      assert.matches("^memory\t1\t0\n", outcome(loop, nil, "memory_limit = 1 << 22"))
    end)
  end)
end
