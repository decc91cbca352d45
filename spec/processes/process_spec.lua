local helpers = require "spec.helpers"
local lfs = require "lfs"
local native = require "native"
local probe = require "probe"
local tidepool = require "tidepool"
local failure, contains = helpers.failure, helpers.contains

local function processes(options)
  options = options or {}
  options.isolation, options.max_workers = "process", options.max_workers or 1
  return tidepool.new(options)
end

-- Its first thread is a zombie before the others have let go of its socket.
local function is_gone(id)
  local file <close> = io.open(("/proc/%d/status"):format(id))
  local status = file and file:read "a" or ""
  return not status:find "State:%s+[^Z%s]" and tonumber(status:match "Threads:%s+(%d+)" or 0) <= 1
end

local function await_gone(id)
  helpers.eventually(function() return is_gone(id) end)
end

describe("worker processes #needs_own_executor", function()
  it("are kept from task to task, and end with their pool", function()
    local pool = processes()
    local id = pool:submit(native.id):get()
    assert.not_equal(native.id(), id)
    assert.equal(id, pool:submit(native.id):get())
    pool:close()
    assert.is_nil(lfs.attributes("/proc/" .. id))
  end)

  for how, words in pairs { segfault = "SIGSEGV", abort = "SIGABRT", exit = "exited with status 3" } do
    it("fail only the task that ends one by " .. how, function()
      local pool <close>, gate = processes { max_workers = 2 }, helpers.gate()
      local other = pool:submit(gate.pass, "fine")
      local err = failure(pool:submit(native.crash, how))
      assert.equal("crashed", err.kind)
      contains(err.message, words)
      gate.open()
      assert.same({ "fine", 1 }, { other:get(), pool:submit(math.abs, -1):get() })
    end)
  end

  it("retry a crash, also when a child of the worker holds its link open", function()
    local pool <close>, tries = processes { retries = 2 }, tidepool.store()
    local future = pool:submit(function()
      if tries:add "n" == 1 then native.leave_a_child() end
      return tries:get "n" == 3 or native.crash "segfault"
    end)
    assert.is_true(future:get(60))
  end)

  it("fail no task when one dies while idle, and lose no moved file", function()
    local pool <close> = processes()
    for round = 1, 20 do
      local id, file = pool:submit(native.id):get(), io.tmpfile()
      probe.signal(19, id)
      file:write(round):seek "set"
      helpers.eventually(
        function() return helpers.read(("/proc/%d/stat"):format(id)):find "%) T" end
      )
      if round % 2 == 0 then probe.signal(9, id) end
      local future = pool:submit(function(moved) return moved:read "n" end, tidepool.move(file))
      if round % 2 == 1 then probe.signal(9, id) end
      assert.equal(round, future:get(60))
    end
  end)

  it("notice a death during a wait on a channel, and take no message for it", function()
    local pool <close>, ids, jobs = processes(), tidepool.channel(), tidepool.channel()
    for _, sends in ipairs { false, true } do
      local future = pool:submit(function() return ids:send(native.id()) and jobs:receive() end)
      local id = ids:receive()
      helpers.eventually(
        function() return helpers.read(("/proc/%d/stat"):format(id)):find "%) S" end
      )
      probe.signal(9, id)
      await_gone(id)
      if sends then jobs:send "job" end
      contains(failure(future), "crashed: the worker process was killed by SIGKILL")
    end
    assert.equal("job", jobs:receive(0))
  end)

  it("put back a message that was sent to one, if it dies before it has read that", function()
    local pool <close>, ids, jobs = processes(), tidepool.channel(), tidepool.channel(0)
    local future = pool:submit(function() return ids:send(native.id()) and jobs:receive() end)
    local id, file = ids:receive(), io.tmpfile()
    helpers.eventually(
      function() return pool:tasks()[1].waiting_for == "a value from a channel" end
    )
    probe.signal(19, id)
    helpers.eventually(function() return helpers.read(("/proc/%d/stat"):format(id)):find "%) T" end)
    file:write("job"):seek "set"
    assert.is_true(jobs:send(tidepool.move(file)))
    probe.signal(9, id)
    assert.equal("crashed", failure(future).kind)
    assert.equal("job", assert(jobs:receive(0)):read "a")
  end)

  it("stop Lua code as threads do, and keep the worker", function()
    local pool <close>, log, never = processes(), tidepool.channel(), tidepool.channel(0)
    local id = pool:submit(native.id):get()
    for _, wait in ipairs {
      load "while true do end",
      function() tidepool.sleep(1000) end,
      function() never:receive() end,
      function() never:send(1) end,
      function() tidepool.run { "sleep", "1000" } end,
    } do
      local future = pool:submit(function()
        local _ <close> = setmetatable({}, { __close = function(_, err) log:send(err.kind) end })
        log:send "begun"
        wait()
      end)
      assert.equal("begun", log:receive(60))
      future:cancel()
      assert.same({ "cancelled", "cancelled" }, { failure(future).kind, log:receive(0) })
    end
    assert.equal(id, pool:submit(native.id):get())
  end)

  it(
    "stop any other code by force, with its commands, and are never stuck #needs_stuck_worker",
    function()
      local pool <close>, ids = processes { max_workers = 4, timeout = 0.2 }, tidepool.channel()
      local futures = {
        pool:submit(string.find, ("a"):rep(60), ("a*"):rep(30) .. "b"),
        pool:submit(table.move, {}, 1, 1e15, 1),
        pool:submit(function() probe.signal(19) end),
        pool:with({ timeout = math.huge }):submit(function()
          ids:send(io.popen("sleep 1000 & echo $!; wait"):read "n")
          native.block()
        end),
      }
      local command = ids:receive(60)
      futures[4]:cancel()
      for index, future in ipairs(futures) do
        assert.equal(index == 4 and "cancelled" or "timeout", failure(future).kind)
      end
      await_gone(command)
      helpers.has_counts(pool, { stuck = 0, active = 0 })
    end
  )

  it("hold what C modules allocate to memory_limit", function()
    local pool <close> = processes { memory_limit = 4e6 }
    assert.is_true(pool:submit(native.allocate, 3, true):get())
    assert.equal("memory", failure(pool:submit(native.allocate, 100, true)).kind)
    assert.equal("memory", failure(pool:submit(native.allocate, 1000, false)).kind)
    assert.is_true(pool:with({ memory_limit = math.huge }):submit(native.allocate, 100, true):get())
  end)

  it("start each task in the script's directory and environment", function()
    local folder <close>, home = helpers.folder(), lfs.currentdir()
    native.setenv("SPEC_VALUE", "first")
    local pool <close> =
      processes { max_tasks = 3, init = function() native.setenv("SPEC_VALUE", "init") end }
    native.setenv("SPEC_VALUE", "later")
    for _ = 1, 5 do
      local future = pool:submit(function()
        local seen = { lfs.currentdir(), os.getenv "SPEC_VALUE", os.getenv "SPEC_OTHER" }
        lfs.chdir(folder.path)
        native.setenv("SPEC_VALUE", "task")
        native.setenv("SPEC_OTHER", "task")
        return seen
      end)
      assert.same({ home, "later" }, future:get())
    end
  end)

  it("refuse pools, futures and pointers, wherever they are", function()
    local pool <close>, channel = processes(), tidepool.channel()
    local pointer = debug.upvalueid(is_gone, 1)
    contains(helpers.transfer_refusal(pool, type, { pool }), "argument 1[1]: a tidepool.pool")
    contains(
      helpers.transfer_refusal(pool, type, { at = pointer }),
      "argument 1.at: a light userdata"
    )
    contains(helpers.transfer_refusal(pool, tidepool.new), "result 1: a tidepool.pool")
    for _, value in ipairs { pool:submit(type, 1), pointer, tidepool.share { pointer } } do
      channel:send { value }
      contains(helpers.transfer_refusal(pool, function() channel:receive() end), "cannot cross")
    end
    assert.equal(require("probe").null, pool:submit(select, 1, require("probe").null):get())
  end)

  it("pass on the channels, stores and shared tables that a task makes", function()
    local pool <close>, shared = processes(), tidepool.share { 1 }
    local channel, store, own, same = pool
      :submit(function()
        local outer, inner, made = tidepool.channel(2), tidepool.channel(), tidepool.store()
        inner:close "why"
        outer:send(inner)
        outer:send(outer)
        made:set("list", { made })
        return outer, made, tidepool.share { a = { "b" } }, shared
      end)
      :get()
    assert.same({ nil, "timeout" }, { channel:send(1, 0) })
    local inner = channel:receive()
    assert.equal("why", helpers.raised(inner.receive, inner).value)
    assert.is_true(channel:receive() == channel and store:get("list")[1] == store)
    assert.same({ "b", true }, { own.a[1], same == shared })
    store:set("list", nil)
  end)

  it("let go of the channels that a long task has dropped #plain", function()
    local source = [[
      local pool, requests = tidepool.new { isolation = "process" }, tidepool.channel(1)
      pool:submit(function() for reply in requests:each() do reply:send(true) collectgarbage() end end)
      for _ = 1, 1000 do
        local reply = tidepool.channel()
        reply:pollfd()
        requests:send(reply)
        reply:receive()
        collectgarbage()
      end
      requests:close()
    ]]
    assert.same(
      { status = 0, out = "", err = "" },
      helpers.script(source, "ulimit -n 200; " .. helpers.host)
    )
  end)

  it("take the data that stdio has read ahead from a pipe", function()
    local folder <close>, pool = helpers.folder(), processes()
    tidepool.run { "mkfifo", folder "fifo" }
    pool:submit(helpers.write, folder "fifo", "one\ntwo\n" .. ("three\n"):rep(2000))
    local file = io.open(folder "fifo")
    assert.equal("one", file:read())
    local line, rest = pool
      :submit(function(moved) return moved:read(), tidepool.move(moved) end, tidepool.move(file))
      :get()
    assert.same({ "two", ("three\n"):rep(2000) }, { line, rest:read "a" })
  end)

  it("finish a task's own pools before its future resolves", function()
    local folder <close>, pool = helpers.folder(), processes()
    local sum = pool:submit(function()
      local own, local_channel = tidepool.new(), tidepool.channel(0)
      own:after(0.02, function() io.open(folder.path .. "/late", "w"):close() end)
      own:submit(function() local_channel:send(2) end)
      return local_channel:receive() + 1
    end)
    assert.same({ 3, "file" }, { sum:get(), lfs.attributes(folder "late", "mode") })
    local outer = tidepool.channel()
    contains(
      failure(pool:submit(function()
        tidepool.new():submit(function() outer:send(1) end):get()
      end)),
      "cannot reach"
    )
  end)

  it("are killed for sending what cannot be read", function()
    local pool <close> = processes { sandbox = true, init = function() require "native" end }
    for bytes, words in pairs {
      [string.pack("jI4I4", 1 << 40, 0, 0)] = "larger than the limit",
      [string.pack("jI4I4 jjj", 24, 0, 0, 3, 0, 77)] = "not known",
    } do
      local err =
        failure(pool:submit(function() return native.write(3, bytes) and native.block() end))
      assert.equal("crashed", err.kind)
      contains(err.message, words)
    end
  end)

  for name, interpreter in pairs(helpers.interpreters) do
    it("do not outlive " .. name .. ", nor do their commands", function()
      local run = helpers.script(
        [[
        local pool, ids = tidepool.new { isolation = "process" }, tidepool.channel()
        local native = require "native"
        pool:submit(function()
          ids:send(native.id() .. " " .. io.popen("trap '' TERM HUP; sleep 1000 & echo $!; wait"):read())
          native.block()
        end)
        print(ids:receive())
        require("probe").signal(9)
      ]],
        interpreter
      )
      assert.equal(137, run.status)
      for _, id in ipairs { assert(run.out:match "(%d+) (%d+)") } do
        await_gone(id)
      end
    end)
  end

  it("need a worker program of this version, and say so", function()
    local folder <close> = helpers.folder()
    local other =
      helpers.write(folder "other", '#!/bin/bash\nprintf "%-64s" "tidepool 9.9" >&$2; sleep 1000')
    tidepool.run { "chmod", "+x", other }
    for program, words in pairs {
      [folder "missing"] = "No such file",
      ["/bin/false"] = "exited with status 1 before it answered",
      [other] = "is 'tidepool 9.9",
    } do
      local run = helpers.script(
        'tidepool.new { isolation = "process" }',
        ("TIDEPOOL_WORKER=%s %s"):format(program, helpers.host)
      )
      assert.equal(1, run.status)
      contains(run.err, words)
    end
  end)

  it("say when the module finds no worker program at all #plain", function()
    local folder <close> = helpers.folder()
    tidepool.run { "cp", "build/lua/tidepool.so", folder.path }
    local interpreter = ("PATH=/nowhere LUA_CPATH=%s $(command -v %s)"):format(
      folder "?.so",
      helpers.lua
    )
    contains(
      helpers.script('tidepool.new { isolation = "process" }', interpreter).err,
      "worker program is missing"
    )
  end)
end)

describe("a sandbox in worker processes #needs_own_executor", function()
  local function load_native() require "native" end

  it("has the kernel refuse files, sockets, processes and signals to a C module", function()
    local folder <close> = helpers.folder()
    for sandbox, answer in pairs { [true] = "Operation not permitted", [false] = "allowed" } do
      local pool <close> = processes { sandbox = sandbox, init = load_native }
      local path = folder(tostring(sandbox))
      local answers = pool:submit(native.try_everything, path, native.id()):get()
      assert.same({ file = answer, socket = answer, process = answer, signal = answer }, answers)
      assert.equal(sandbox, not lfs.attributes(path))
    end
  end)

  it("has only its link and the output streams", function()
    local source = [[
      local pool = tidepool.new { isolation = "process", sandbox = true, init = function() require "native" end }
      io.write(tidepool.run({ "ls", ("/proc/%d/fd"):format(pool:submit(require("native").id):get()) }).stdout)
    ]]
    assert.equal("1\n2\n3\n", helpers.script(source, nil, "5</dev/null").out)
  end)

  it("gets a new worker whenever init must run again", function()
    local function open() _G.file = assert(io.open "/dev/null") end
    local each <close> = processes { sandbox = true, init = open }
    local kept <close> = processes { sandbox = true, init = open, reuse_state = "until_error" }
    for round = 1, 3 do
      assert.equal(round, each:submit(math.abs, round):get())
      assert.equal("no", failure(kept:submit(error, "no", 0)).message)
    end
  end)
end)

describe("max_tasks", function()
  for _, isolation in ipairs { "state", "process" } do
    it("replaces a worker of isolation " .. isolation, function()
      local pool <close> =
        tidepool.single { isolation = isolation, max_tasks = 3, reuse_state = true }
      local function count()
        _G.count = (rawget(_G, "count") or 0) + 1
        return _G.count
      end
      assert.same({ 1, 2, 3, 1, 2, 3, 1 }, pool:map(count, helpers.range(7)))
      helpers.has_counts(pool, { spawned = 3, retired = 2, peak_workers = 1 })
    end)
  end
end)
