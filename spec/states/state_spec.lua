local helpers = require "spec.helpers"
local probe = require "probe"
local tidepool = require "tidepool"
local failure, contains = helpers.failure, helpers.contains

local function source(name) return helpers.is_reference and "new" or name end

describe("a task's state", function()
  local pool
  before_each(function() pool = tidepool.single() end)
  after_each(function() pool:close() end)

  it("shows no trace of seeded random vandalism before it", function()
    local vandal = require "vandal"
    local pristine = pool:submit(vandal.fingerprint):get()
    -- A worker's first task runs in a state that was built, not restored.
    for seed = 1, 150 do
      local ok, after = pool:submit(vandal.strike, seed):result()
      assert(not ok or after ~= pristine, seed)
      assert.equal(pristine, pool:submit(vandal.fingerprint):get())
    end
    helpers.has_counts(pool, { spawned = 1, state_source = source "image" })
  end)

  it("draws different random numbers in each task", function()
    for _, draw in ipairs {
      function() return math.random(0) end,
      function() return math.randomseed() and math.random(0) end,
    } do
      local seen = {}
      for _, number in ipairs(pool:map(draw, helpers.range(200))) do
        assert.is_nil(seen[number])
        seen[number] = true
      end
    end
  end)

  it("survives a stack overflow, in Lua and in C", function()
    local function deeper() return 1 + deeper() end
    local function through_c() string.gsub("x", ".", through_c) end
    local assert = function(ok, message) return ok or error(message, 0) end -- not busted's
    local function chained_closes()
      local previous = coroutine.create(print)
      for _ = 1, 20000 do
        local inner = previous
        previous = coroutine.create(function()
          local _ <close> = setmetatable(
            {},
            { __close = function() assert(coroutine.close(inner)) end }
          )
          coroutine.yield()
        end)
        coroutine.resume(previous)
      end
      assert(coroutine.close(previous))
    end
    for _, overflow in ipairs { deeper, through_c, chained_closes } do
      contains(failure(pool:submit(overflow)), "stack overflow")
    end
  end)

  it("fails on os.exit, even in a pcall, and on a change of locale #needs_one_process", function()
    contains(failure(pool:submit(function() return pcall(os.exit, 3) end)), "os.exit cannot end")
    contains(failure(pool:submit(os.setlocale, "C.UTF-8")), "locale")
    assert.equal("C", pool:submit(os.setlocale):get())
    assert.equal("C", pool:submit(os.setlocale, "C", "numeric"):get())
  end)

  it("gets an error, not a signal, from a broken pipe", function()
    local ok = pool
      :submit(function() return io.popen("exit", "w"):write(("x"):rep(1 << 20)) and true end)
      :get()
    assert.is_nil(ok)
  end)

  it("gives children ordinary signal settings, and leaves the process's alone", function()
    local status = pool
      :submit(function() return io.popen("exec cat /proc/self/status"):read "a" end)
      :get()
    assert.equal(0, tonumber(status:match "SigBlk:%s*(%x+)", 16))
    assert.equal(0, tonumber(status:match "SigIgn:%s*(%x+)", 16) & 0x7ffffffe)

    local folder <close>, before = helpers.folder(), probe.ignores_interrupts()
    os.execute("mkfifo " .. folder "fifo")
    local future = pool:submit(os.execute, "cat " .. folder "fifo")
    local fifo = io.open(folder "fifo", "w")
    assert.equal(before, probe.ignores_interrupts())
    fifo:close()
    assert.same({ true, "exit", 0 }, { future:get() })
  end)

  it("prints whole lines from four tasks and the script at once", function()
    local run = helpers.script [[
      local function shout(word)
        for i = 1, 2500 do
          print(word, i, word)
          io.write(word, "\t", i, "\t", word, "\n")
        end
      end
      local pool <close> = tidepool.fixed(4)
      for word in ("one two three four"):gmatch "%a+" do pool:submit(shout, word) end
      shout "script"
    ]]
    local rest, lines = run.out:gsub("(%a+)\t%d+\t%1\n", "")
    assert.same({ "", 25000 }, { rest, lines })
  end)

  it("shows warnings as lua does", function()
    local run =
      helpers.script [[tidepool.new():submit(function() warn "no" warn "@on" warn("a", "b") end)]]
    assert.equal("Lua warning: ab\n", run.err)
  end)

  it("reuses freed memory across sizes, and keeps its data whole", function()
    assert.is_true(pool
      :submit(function()
        local kept = {}
        for size = 50, 950, 100 do
          local batch = {}
          for i = 1, 8000 do
            batch[i] = ("%" .. 40 .. "d"):format(i):rep(size // 40)
          end
          kept[size] = batch[777]
        end
        for size, text in pairs(kept) do
          if text ~= ("%40d"):format(777):rep(size // 40) then return false end
        end
        return true
      end)
      :get())
  end)
end)

describe("init", function()
  it("prepares what each task starts from, once for a worker", function()
    local pool <close> = tidepool.single {
      init = function()
        _G.json, _G.list, _G.born = require "dkjson", { 1 }, require("tidepool").now()
      end,
    }
    local function use()
      table.insert(_G.list, 2)
      return _G.json.encode(_G.list), _G.born
    end
    local first, second = { pool:submit(use):get() }, { pool:submit(use):get() }
    assert.same({ "[1,2]", "[1,2]" }, { first[1], second[1] })
    assert.equal(not helpers.is_reference, first[2] == second[2])
    helpers.has_counts(pool, { state_source = source "image" })
    assert.is_function(pool:options().init)
  end)

  for what, init in pairs {
    ["an unknown C object"] = function() _G.uv = require "luv" end,
    ["a file"] = function() _G.file = io.open "/dev/null" end,
    ["a finalizer"] = function() getmetatable("").kept = setmetatable({}, { __gc = type }) end,
    ["a coroutine"] = function() _G.step = coroutine.wrap(print) end,
    ["a module's random number"] = function()
      package.preload.prefix = load "return math.random(0)"
      require "prefix"
    end,
  } do
    it("runs for each task once it leaves " .. what, function()
      local pool <close> = tidepool.single {
        init = function()
          init()
          _G.born = require("tidepool").now()
        end,
      }
      local born = pool:map(function() return _G.born end, helpers.range(4))
      assert.is_true(born[1] < born[2] and born[2] < born[3] and born[3] < born[4])
      helpers.has_counts(pool, { state_source = source "init_per_task" })
    end)
  end

  it("is not counted in a task's timeout, and nor is loading the task's modules", function()
    local folder <close>, path = helpers.folder(), package.path
    finally(function()
      package.path, package.loaded.slow = path, nil
    end)
    package.path = folder "?.lua;" .. path
    helpers.write(folder "slow.lua", "math.random() if pass then pass() end return {}")
    local slow, gate = require "slow", helpers.gate()
    local pass = gate.pass
    local pool <close> =
      tidepool.single { timeout = 0.01, init = function() _G.pass = pass(pass) end }
    local _ <close> = gate
    local future = pool:submit(function() return tidepool.sleep(math.huge), slow end)
    for _ = 1, 2 do
      gate.await_arrivals(1)
      assert.is_false(future:wait(0.05))
      gate.let_one_through()
    end
    contains(failure(future), "ran past its timeout of 0.01 s")
  end)

  it("has a limit of its own #plain", function()
    local pool <close> = tidepool.single { timeout = 0.02, init = load "while true do end" }
    contains(
      failure(pool:submit(print)),
      "never began: init and loading its modules took more than 10.02 s"
    )
  end)

  it("is run by prestart, which counts no task", function()
    local runs = tidepool.channel()
    local pool <close> =
      tidepool.fixed(2, { init = function() runs:send(true) end, reuse_state = true })
    assert.same({ 2, 2 }, { pool:prestart(), #runs })
    helpers.has_counts(pool, { idle = 2, submitted = 0, completed = 0 })
    pool:map(type, helpers.range(20))
    assert.equal(2, #runs)

    local imaged <close> = tidepool.fixed(1, { init = function() _G.born = tidepool.now() end })
    imaged:prestart()
    local ready = tidepool.now()
    assert.equal(not helpers.is_reference, imaged:submit(load "return born"):get() < ready)
  end)

  it("fails each task with its error, and prestart too", function()
    local broken <close> = tidepool.fixed(2, { init = function() error "no database" end })
    helpers.refuses("no database", broken.prestart, broken)
    for _ = 1, 2 do
      contains(failure(broken:submit(print)), "no database")
    end
    helpers.has_counts(broken, { submitted = 2, failed = 2 })
    local file = io.open "/dev/null"
    helpers.refuses("init, upvalue 'file'", tidepool.new, { init = function() return file end })
  end)

  it("keeps its package.path until the script sets another", function()
    local pool <close> = tidepool.single { init = function() package.path = "init/?.lua" end }
    local function get_path() return package.path end
    local before = package.path
    finally(function() package.path = before end)
    assert.equal("init/?.lua", pool:submit(get_path):get())
    package.path = "later/?.lua"
    assert.equal("later/?.lua", pool:submit(get_path):get())
  end)
end)

describe("reuse_state", function()
  local function count()
    _G.count = _G.count + 1
    return _G.count
  end
  local function reusing(options)
    options.reuse_state, options.init = true, options.init or function() _G.count = 0 end
    return tidepool.single(options)
  end

  it("keeps one state for a worker's tasks, past ordinary errors", function()
    local pool <close> = reusing {}
    pool:submit(count)
    failure(pool:submit(error))
    assert.equal(2, pool:submit(count):get())
    helpers.has_counts(pool, { state_source = "reused" })
  end)

  it("discards it after a cancel, a timeout or a memory failure", function()
    local pool <close> = reusing {}
    local gate <close> = helpers.gate()
    for kind, spoil in pairs {
      timeout = function()
        return pool:with({ timeout = 0.1 }):submit(load "_G.count = 9 while true do end")
      end,
      memory = function() return pool:with({ memory_limit = 1e5 }):submit(string.rep, "x", 1e7) end,
      cancelled = function()
        local future = pool:submit(gate.pass)
        gate.await_arrivals(1)
        future:cancel()
        return future
      end,
    } do
      pool:submit(count)
      assert.equal(kind, failure(spoil()).kind)
      assert.equal(1, pool:submit(count):get())
    end
  end)

  it("finalizes it when the worker ends", function()
    local log = tidepool.channel()
    local pool = reusing {
      init = function()
        _G.connection = setmetatable({}, { __gc = function() log:send "closed" end })
      end,
    }
    pool:submit(type, 1):get()
    assert.equal(0, #log)
    pool:close()
    assert.same({ "closed" }, helpers.drain(log))
  end)
end)
