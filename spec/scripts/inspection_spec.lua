local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local contains = helpers.contains

-- A sanitizer's build cannot read the stack of a thread that sleeps, so those specs are #plain.
for _, isolation in ipairs { "state", "process" } do
  describe(("pool:tasks, under isolation = %s, #needs_own_executor"):format(isolation), function()
    local pool
    before_each(function() pool = tidepool.new { isolation = isolation, max_workers = 2 } end)
    after_each(function() pool:close(0) end)

    local function running_once(condition)
      local task
      helpers.eventually(function()
        task = pool:tasks()[1]
        return task and condition(task)
      end)
      return task
    end

    it("says which item is in an endless loop, and where", function()
      for _, batch in ipairs { false, 10 } do
        local line = debug.getinfo(1, "l").currentline + 4
        local function work(item)
          if item ~= 37 then return end
          -- stylua: ignore
          repeat until item ~= 37
        end
        local step, _, _, _ <close> = pool
          :with({ name = "items", batch = batch, ordered = false })
          :imap(work, helpers.range(40))
        step()
        local task = running_once(
          function(task) return task.traceback and task.traceback:find(":" .. line .. ":") end
        )
        assert.same({ "items", "running", 1 }, { task.name, task.status, task.attempt })
        assert.is_true(task.elapsed > 0 and task.waiting_for == nil)
        assert.equal(37, task.index)
      end
    end)

    it("says what a task waits for #plain", function()
      local channel = tidepool.channel()
      local future = pool:submit(function() return (channel:receive()) end)
      local task = running_once(function(task) return task.waiting_for end)
      assert.equal("a value from a channel", task.waiting_for)
      assert.matches("'receive'\n\t.*inspection_spec.lua:%d+", task.traceback)
      channel:send(1)
      assert.equal(1, future:get())
    end)

    it("shows a task that is blocked in C, and does not wake it #plain", function()
      local probe, folder <close> = require "probe", helpers.folder()
      os.execute("mkfifo " .. folder "fifo")
      local future = pool:submit(function(path) return (probe.poll_file(path)) end, folder "fifo")
      for _ = 1, 3 do
        running_once(
          function(task)
            return (task.traceback or ""):find "'poll_file'\n\t.*inspection_spec.lua:%d+"
          end
        )
      end
      helpers.write(folder "fifo", "x")
      assert.equal(1, future:get())
    end)

    it("gives the timeout of a task that is blocked in C its line #plain", function()
      local result = helpers.script(([[
        local native = require "native"
        local pool = tidepool.new { isolation = %q, timeout = 0.2 }
        print(select(2, pool:submit(function()
          native.block()
        end):result()).traceback)
      ]]):format(isolation))
      assert.matches("in function 'block'\n\t.*job.lua:4:", result.out)
    end)

    it("does not restart the count of a task's own hook", function()
      local done = tidepool.array("u8", 1)
      local future = pool:submit(function()
        debug.sethook(function() done[1] = 1 end, "", 20000000)
        repeat
        until done[1] == 1
      end)
      helpers.eventually(function() return pool:tasks() and future:wait(0) end)
      assert.equal(1, done[1])
    end)

    it("keeps a task's own hook working", function()
      local done = tidepool.array("u8", 1)
      local future = pool:submit(function()
        local lines, rounds = 0, 0
        debug.sethook(function() lines = lines + 1 end, "l")
        -- stylua: ignore
        repeat rounds = rounds + 1 until done[1] == 1
        return lines - rounds, select(2, debug.gethook())
      end)
      for _ = 1, 5 do
        running_once(function(task) return task.traceback end)
      end
      done[1] = 1
      assert.same({ 1, "l", 0 }, { future:get() })
    end)

    it("lists those that wait, oldest first", function()
      local gate <close> = helpers.gate()
      pool:configure { max_workers = 1 }
      pool:with({ key = "k" }):submit(gate.pass)
      gate.await_arrivals(1)
      for _, options in ipairs {
        { name = "a", priority = -1 },
        { name = "b", key = "k" },
        { name = "c" },
      } do
        pool:with(options):submit(type, 1)
      end
      pool:with({ name = "later" }):after(1000, type, 1)
      local queued = pool:tasks("queued", 2)
      assert.same(
        { 2, "a", "b", "queued" },
        { #queued, queued[1].name, queued[2].name, queued[1].status }
      )
      assert.equal("later", pool:tasks("scheduled")[1].name)
      helpers.refuses("it keeps none", pool.tasks, pool, "failed")
    end)
  end)

  describe(("the command, under isolation = %s, #needs_own_executor"):format(isolation), function()
    it("writes every stack at SIGQUIT, and goes on", function()
      local folder <close> = helpers.folder()
      local source = ([[
        local pool, done = tidepool.new { name = "busy", isolation = %q }, tidepool.array("u8", 2)
        local future = pool:submit(function()
          done[2] = 1 repeat until done[1] == 1
        end)
        repeat until done[2] == 1
        require("probe").signal(3)
        repeat until io.open(%q):read("a"):find "job.lua:3:"
        done[1] = 1
        print(future:result())
      ]]):format(isolation, folder "err")
      assert.equal("true\n", helpers.script(source, nil, "2>" .. folder "err").out)
      local pattern =
        "SIGQUIT: the script\n.*job.lua:[67]: in main chunk\npool 'busy': 1 running.*\ntask '.-job.lua:2', attempt 1"
      assert.matches(pattern, helpers.read(folder "err"))
    end)

    it("writes a profile of the script and its tasks #plain", function()
      local folder <close> = helpers.folder()
      local source = ([[
        local function spin() local stop = os.clock() + 0.2 repeat for _ = 1, 1e5 do end until os.clock() > stop end
        local function in_a_task() spin() end
        tidepool.new({ name = "a;b", isolation = %q }):submit(function() in_a_task() end):get()
        spin()
      ]]):format(isolation)
      local run =
        helpers.script(source, helpers.host .. " --profile " .. helpers.quote(folder "é p"))
      assert.matches("^profile: %d+ samples.-\n +%d+%%  spin %(.-job.lua:1%)\n", run.err)
      local profile = "\n" .. helpers.read(folder "é p")
      assert.matches("\nscript;main chunk [^;]*;spin [^;]* %d+\n", profile)
      assert.matches("\na,b;function [^;]*;in_a_task [^;]*;spin [^;]* %d+\n", profile)
      contains(
        helpers.script("", helpers.host .. " --profile /nowhere/p").err,
        "cannot write a profile"
      )
    end)
  end)
end

describe("tidepool.current", function()
  it("is nil in the script, and describes a task", function()
    assert.is_nil(tidepool.current())
    for _, isolation in ipairs { "state", "process", "none" } do
      local pool <close> = tidepool.new { isolation = isolation, retries = 1 }
      local function second_try()
        return assert(tidepool.current().attempt == 2 and tidepool.current())
      end
      assert.same(
        { name = "job", attempt = 2 },
        pool:with({ name = "job" }):submit(second_try):get()
      )
      for _, batch in ipairs { false, 2 } do
        local indices = pool
          :with({ batch = batch })
          :map(function() return tidepool.current().index end, { 0, 0, 0 })
        assert.same({ 1, 2, 3 }, indices)
      end
    end
  end)
end)

describe("a trace", function()
  it("holds the task that never finished, and is whole after a kill", function()
    local folder <close> = helpers.folder()
    local source = ([[
      local pool = tidepool.new()
      pool:map(type, tidepool.range(1, 1000))
      pool:with({ name = "hangs" }):submit(tidepool.sleep, 1000)
      repeat tidepool.sleep(0.01) until io.open(%q):read("a"):find "hangs"
      require("probe").signal(9)
    ]]):format(folder "run.json")
    helpers.script(source, helpers.host .. " --trace " .. folder "run.json")
    local outcomes = {}
    for _, event in ipairs(require("dkjson").decode(helpers.read(folder "run.json")).traceEvents) do
      if event.ph == "X" then
        outcomes[event.args.outcome] = (outcomes[event.args.outcome] or 0) + 1
      end
    end
    assert.same({ ok = 1000, unfinished = 1 }, outcomes)
  end)
end)
