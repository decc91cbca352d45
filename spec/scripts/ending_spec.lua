local helpers = require "spec.helpers"
local contains, script = helpers.contains, helpers.script

for name, interpreter in pairs { ["the host"] = helpers.host, ["stock Lua"] = helpers.stock_lua } do
  local after_lost_work = interpreter == helpers.host and 1 or 0 -- lua5.4 chooses its own status

  describe("the end of a script in " .. name, function()
    it(
      "waits for accepted work, across pools, and cancels repeating tasks #needs_pool_in_task",
      function()
        local folder <close> = helpers.folder()
        local run = script(
          [[
        local writers, pool, path = tidepool.new(), tidepool.new(), ...
        pool:every(0.001, type, 1)
        pool:after(0.05, function()
          writers:submit(function() tidepool.sleep(0.05) io.open(path, "w"):write "complete" end)
        end)
      ]],
          interpreter,
          folder "file"
        )
        assert.same({ 0, "", "complete" }, { run.status, run.err, helpers.read(folder "file") })
      end
    )

    it("is an ordinary error exit when it raises while a task runs", function()
      local run = script(
        [[
        tidepool.new():submit(function() require "cjson" tidepool.sleep(0.1) end)
        error "script failed"
      ]],
        interpreter
      )
      assert.equal(1, run.status)
      contains(run.err, "job.lua:2: script failed")
    end)

    for scope, attribute in pairs { ["a forgotten pool"] = "", ["a <close> pool"] = "<close>" } do
      it("cancels, and says so, a consumer that nothing can wake in " .. scope, function()
        local run = script(
          ([[
          local pool %s, channel = tidepool.single(), tidepool.channel()
          pool:submit(function() for value in channel:each() do print(value) end end)
          pool:submit(print, "queued behind")
          tidepool.new():after(0.1, function() channel:send "still sent" end)
        ]]):format(attribute),
          interpreter
        )
        assert.same({ after_lost_work, "still sent\nqueued behind\n" }, { run.status, run.out })
        assert.matches("cancelled 1 task.*nothing can end.*job.lua:2", run.err)
      end)
    end

    it("exits, and says so, when it raises with such a consumer", function()
      local run = script(
        [[
        local channel = tidepool.channel()
        tidepool.new():submit(function() channel:receive() end)
        error "script failed"
      ]],
        interpreter
      )
      assert.equal(1, run.status)
      assert.matches("script failed.*cancelled 1", run.err)
    end)

    it(
      "does not wait for a stuck worker, nor hide the tasks behind it #needs_stuck_worker",
      function()
        local run = script(
          [[
        local pool, probe = tidepool.single(), require "probe"
        local future = pool:submit(probe.hold)
        repeat until probe.counts() == 1
        future:cancel()
        pool:submit(print, "never")
      ]],
          "LSAN_OPTIONS=detect_leaks=0 " .. interpreter -- it cannot see what a live arena holds
        )
        assert.same({ after_lost_work, "" }, { run.status, run.out })
        assert.matches("its workers are stuck\n$", run.err)
      end
    )

    it("in the child of a fork reruns nothing, and can make a new pool", function()
      -- ThreadSanitizer cannot follow threads that the child of a threaded process starts.
      local run = script(
        [[
        local probe, pool <close> = require "probe", tidepool.single()
        local gate = tidepool.channel()
        local finished = pool:submit(math.abs, 7)
        pool:submit(function() gate:receive() end)
        local queued = pool:submit(print, "queued ran")
        finished:wait()
        local child = probe.fork()
        if child == 0 then
          for _, call in ipairs { { pool.submit, pool, print }, { queued.get, queued }, { gate.send, gate, 1 },
            { tidepool.all, { queued } }, { pool.stats, pool } } do
            local _, err = pcall(table.unpack(call))
            assert(err.kind == "rejected" and err.message:find "fork", err)
          end
          print(finished:get(), tidepool.new():submit(math.abs, 8):get())
          return
        end
        print(probe.wait(child))
        gate:close()
      ]],
        helpers.is_sanitized and helpers.stock_lua or interpreter
      )
      assert.same({ status = 0, out = "7\t8\n0\nqueued ran\n", err = "" }, run)
    end)
  end)
end

describe("a signal to the host", function()
  for signal, number in pairs { SIGHUP = 1, SIGINT = 2, SIGTERM = 15 } do
    it(signal .. " ends tasks, their children and the script #needs_one_process", function()
      local folder <close> = helpers.folder()
      os.execute("mkfifo " .. folder "fifo")
      local run = script(
        [[
        local number, fifo = ...
        local _ <close> = setmetatable({}, { __close = function() print "cleaned up" end })
        local pool <close> = tidepool.new()
        pool:submit(os.execute, ("exec 3>%s; kill -%d $PPID; sleep 1000"):format(fifo, number))
        tidepool.channel():receive()
      ]],
        nil,
        ("%d %s & cat %s; wait $!"):format(number, folder "fifo", folder "fifo")
      )
      assert.same({ status = 128 + number, out = "cleaned up\n", err = "" }, run)
    end)
  end

  it("ends a wait that has begun and is not yet asleep", function()
    for _, wait in ipairs { "tidepool.sleep, 1000", "channel.receive, channel", "future.get, future" } do
      local run = script(([[
        local _ <close> = setmetatable({}, { __close = function() print "cleaned up" end })
        local channel, future = tidepool.channel(), tidepool.new():after(1000, print)
        require("probe").signal_within(15, %s)
      ]]):format(wait))
      assert.same({ status = 143, out = "cleaned up\n", err = "" }, run)
    end
  end)

  it(
    "ends a script that no hook can reach, and one that is finishing its work #plain #needs_one_process",
    function()
      for _, rest in ipairs { "coroutine.wrap(function() while true do end end)()", "" } do
        local run = script([[
        tidepool.new():after(0.05, function() require("probe").signal(15) tidepool.sleep(1000) end)
      ]] .. rest)
        assert.equal(143, run.status)
      end
    end
  )

  it("writes the unread failures of a script that is blocked in C #plain", function()
    local run = script [[
      local server, pool = assert(require("socket").bind("127.0.0.1", 0)), tidepool.new()
      local failed = pool:submit(error, "never read")
      failed:wait()
      require("probe").signal_within(15, server.accept, server)
    ]]
    assert.equal(143, run.status)
    assert.matches("unread failure.*never read", run.err)
  end)

  it("is left ignored under nohup", function()
    local run =
      script([[require("probe").signal(1) print "alive"]], "trap '' HUP; " .. helpers.host)
    assert.same({ status = 0, out = "alive\n", err = "" }, run)
  end)

  it("ends it at once the second time", function()
    local run = script [[
      local probe = require "probe"
      pcall(function() probe.signal(2) while true do end end)
      probe.signal(2)
      print "not reached"
    ]]
    assert.same({ 130, "" }, { run.status, run.out })
  end)

  it("interrupts a wait in stock Lua, as any Lua code #needs_one_process", function()
    local run = script(
      [[
      local pool <close> = tidepool.new()
      pool:submit(function()
        local probe = require "probe"
        repeat local stat <close> = io.open "/proc/self/stat" until stat:read("a"):find "%) S"
        probe.signal(2)
        tidepool.sleep(1000)
      end):get(1000)
    ]],
      helpers.stock_lua
    )
    assert.equal(1, run.status)
    contains(run.err, "interrupted!")
  end)
end)

describe("a forgotten task that holds up the end", function()
  -- It ends once it has been named.
  local source = [[
    local log = os.getenv "LOG"
    tidepool.new({ name = "busy" }):with({ name = "loop" }):submit(function()
      repeat
        tidepool.sleep(0.05)
        local file <close> = io.open(log)
      until file:read("a"):find "waits for"
    end)
  ]]
  local LINE = "waits for 1 task(s) of pool 'busy', the first being 'loop'"

  it("is named when the script has raised in stock Lua #plain", function()
    local folder <close> = helpers.folder()
    local log = folder "log"
    script(source .. "error 'oops'", ("LOG=%s %s"):format(log, helpers.stock_lua), "2>" .. log)
    assert.equal(1, helpers.count(helpers.read(log), LINE))
  end)

  it("is named on a terminal by the command", function()
    local folder <close> = helpers.folder()
    helpers.write(folder "job.lua", 'local tidepool = require "tidepool" ' .. source)
    local command = helpers.quote(helpers.host .. " " .. folder "job.lua")
    local run =
      helpers.shell(("LOG=%s script -qfec %s %s"):format(folder "log", command, folder "log"))
    assert.same({ 0, 1 }, { run.status, helpers.count(run.out, LINE) })
  end)
end)
