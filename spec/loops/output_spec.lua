-- The oracle compares what loops write with plain Lua. These are the cases that it cannot have.
local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local contains, refuses = helpers.contains, helpers.refuses

describe("a map's output", function()
  local folder, pool, out
  before_each(function()
    folder, pool = helpers.folder(), tidepool.new { max_workers = 2 }
    out = assert(io.open(folder "out", "w"))
    out:setvbuf "no"
  end)
  after_each(function()
    pool:close()
    local _ <close>, _ = folder, io.type(out) == "file" and out:close()
  end)

  local function written() return helpers.read(folder "out") end

  it("of the earliest unfinished item comes at once, and later ones wait for it", function()
    local file, path, done = out, folder "out", tidepool.channel()
    local function await(text)
      repeat
        local seen <close> = io.open(path)
      until seen:read "a" == text
    end
    pool:map(function(item)
      file:write(item)
      if item == 1 then
        done:receive()
        await "1"
      else
        done:send(true)
        await "12"
      end
    end, { 1, 2 })
  end)

  it("comes as it is written, in whole lines, with ordered = false", function()
    local file, begun, done = out, tidepool.channel(), tidepool.channel()
    pool:with({ ordered = false }):map(function(item)
      if item == 2 then begun:receive() end
      file:write(item):write "a"
      if item == 1 then done:receive(begun:send(true) and nil) end
      file:write "b\n"
      done:send(true)
    end, { 1, 2 })
    assert.equal("2ab\n1ab\n", written())
  end)

  it("follows the line that its task has begun, as a subtask's does", function()
    local file = out
    local function row()
      local inner <close> = tidepool.new()
      file:write "["
      inner:map(function(item) file:write(item) end, { 1, 2 })
      file:write "]<"
      inner:submit(function() file:write "sub" end):get()
      file:write ">\n"
    end
    pool:submit(row):get()
    pool:with({ ordered = false }):map(row, { 1 })
    assert.equal(("[12]<sub>\n"):rep(2), written())
  end)

  it("waits for the loop's turn when an item of a batch goes to on_error", function()
    local file, handled <close> = out, tidepool.new { on_error = function() end }
    for index in
      handled:with({ batch = 4 }):imap(function(item)
        file:write(item)
        assert(item ~= "b")
      end, { "a", "b", "c", "d" })
    do
      file:write(index)
    end
    assert.equal("a1b2c3d4", written())
  end)

  it("includes that of delayed subtasks, and of those in processes #needs_own_executor", function()
    for _, isolation in ipairs { "state", "process" } do
      local file, done = out, tidepool.channel()
      local inner <close> = tidepool.new { isolation = isolation }
      for index in
        pool:imap(function(item)
          if item == "a" then done:receive() end
          inner:after(0.001, function() file:write(item) end):get()
          done:send(true)
        end, { "a", "b" })
      do
        file:write(index)
      end
    end
    assert.equal("a1b2a1b2", written())
  end)

  it("is in order when an actor makes the map, for an item's file #needs_one_process", function()
    local inner <close> = tidepool.fixed(3)
    local actor <close> = inner:actor(function()
      return {
        fill = function(_, file)
          local done = tidepool.channel()
          inner:map(function(item)
            if item == 1 then done:receive() end
            done:send(file:write(item) and true)
          end, { 1, 2 })
        end,
      }
    end)
    local function fill_and_read()
      local file <close> = io.tmpfile()
      actor:call("fill", file):get()
      return file:seek "set" and file:read "a"
    end
    assert.same({ "12" }, pool:map(fill_and_read, { 1 }))
  end)

  it("keeps a line whole while its task writes to another file", function()
    local file, other, begun, done = out, io.tmpfile(), tidepool.channel(), tidepool.channel()
    pool:with({ ordered = false }):map(function(item)
      if item == 2 then begun:receive() end
      other:write(file:write(item) and "x\n")
      if item == 1 then done:receive(begun:send(true) and nil) end
      done:send(file:write "\n" and true)
    end, { 1, 2 })
    assert.equal("2\n1\n", other:close() and written())
  end)

  it("that a full disk has lost is told by close, if the loop was left", function()
    local full = assert(io.open("/dev/full", "w"))
    for _ in pool:imap(function(item) full:write(item) end, { 1 }) do -- luacheck: ignore 512
      break
    end
    contains(select(2, full:close()), "No space")
  end)

  it("raises when a file that is open for appending cannot grow", function()
    helpers.write(
      folder "fill.lua",
      [[local file = io.open(..., "a")
      require("tidepool").new():map(function() file:write(("x"):rep(99), "\n") end, require("tidepool").range(1, 5000))]]
    )
    local command = "trap '' XFSZ; ulimit -f 100; %s %s %s"
    contains(
      helpers.shell(command:format(helpers.host, folder "fill.lua", folder "log")).err,
      "too large"
    )
  end)

  it("raises for a full disk under any of its files", function()
    local file, full = out, assert(io.open("/dev/full", "w"))
    refuses(
      "No space",
      pool.map,
      pool,
      function(item) file:write(full:write(item) and item) end,
      { 1 }
    )
    full:close()
  end)

  it("keeps what a worker process's finalizers write #needs_own_executor", function()
    local result = helpers.script [[
      local file = io.tmpfile()
      local pool = tidepool.new { isolation = "process", reuse_state = true, init = function()
        kept = setmetatable({}, { __gc = function() print "bye"; file:write "bye\n" end })
      end }
      pool:map(print, { 1 })
      pool:close()
      io.write(file:seek "set" and file:read "a")]]
    assert.same({ status = 0, out = "1\nbye\nbye\n", err = "" }, result)
  end)

  it("keeps an inner map's when the item's process is killed #needs_own_executor", function()
    local file, processes <close> = out, tidepool.new { isolation = "process" }
    refuses("signal", processes.map, processes, function()
      local inner <close> = tidepool.new()
      inner:map(function(item) file:write(item) end, { 1, 2 })
      require("jobs").crash()
    end, { 1 })
    assert.equal("12", written())
  end)

  it("is not lost when the map fails, or its loop is left", function()
    local file, done = out, tidepool.channel()
    local function item(number)
      file:write(number)
      if number == 2 then tidepool.sleep(done:send(true) and 1000) end
      return done:receive() and number == 1 and error "no"
    end
    refuses("no", pool.map, pool, item, { 1, 2 })
    assert.equal("12", written())
    for _ in pool:imap(item, { 3, 2 }) do -- luacheck: ignore 512
      break
    end
    assert.equal("1232", written())
  end)

  it("keeps what an item wrote before its timeout or its crash #needs_own_executor", function()
    local file, processes <close> = out, tidepool.new { isolation = "process", max_workers = 2 }
    for _, batch in ipairs { false, 2 } do
      for _ in
        processes:with({ batch = batch, timeout = 0.5 }):imap(function(item)
          file:write(item, " ")
          if item == "crash" then require("jobs").crash() end
          if item == "timeout" then tidepool.sleep(1000) end
        end, { "a", "crash", "b", "timeout", "c" })
      do
        out:write "| "
      end
    end
    assert.equal(("a | crash | b | timeout | c | "):rep(2), written())
  end)

  it("that has outgrown memory comes back from a file, in order", function()
    local file, done, count = out, tidepool.channel(), 3000
    pool:map(function(item)
      if item == 1 then done:receive() end
      file:write(("%9d"):format(item):rep(item % 3 == 0 and 2000 or 1), "\n")
      if item == count then done:send(true) end
    end, tidepool.range(1, count))
    local last = 0
    for line in io.lines(folder "out") do
      last = last + 1
      assert(line == ("%9d"):format(last):rep(last % 3 == 0 and 2000 or 1))
    end
    assert.equal(count, last)
  end)

  it("has a subtask's in its item's place #needs_pool_in_task", function()
    local file, inner <close>, done = out, tidepool.new(), tidepool.channel()
    pool:map(function(item)
      if item == 1 then done:receive() end
      inner:submit(function() file:write(item) end):get()
      done:send(true)
    end, { 1, 2 })
    assert.equal("12", written())
  end)

  it("that cannot be written fails the map, though no task looks", function()
    local full <close> = assert(io.open("/dev/full", "w"))
    for _, size in ipairs { 1, 100000 } do
      refuses(
        "No space left",
        pool.map,
        pool,
        function() full:write(("x"):rep(size)) end,
        { 1, 2, 3 }
      )
    end
    assert.is_nil((pool:submit(function() return full:write("x"):flush() end):get()))
  end)

  it("of a sandbox is in order too #needs_own_executor", function()
    local run = helpers.script [[
      tidepool.new({ sandbox = true, max_workers = 2 }):map(function(n)
        for _ = 1, n == 1 and 3e6 or 0 do end
        print(n)
      end, { 1, 2, 3 })]]
    assert.same({ status = 0, out = "1\n2\n3\n", err = "" }, run)
  end)

  it("ends at a closed pipe", function()
    for _, interpreter in pairs(helpers.interpreters) do
      local source = "tidepool.new():map(print, tidepool.range(1, 1e9))"
      assert.equal("1\n", helpers.script(source, interpreter, "| head -1").out)
    end
  end)

  it("survives Ctrl-C", function()
    local run = helpers.script [[
      local done = tidepool.channel()
      tidepool.new({ max_workers = 2, isolation = "state" }):map(function(n)
        print(n)
        if n == 1 then done:receive() require("probe").signal(2) else done:send(true) end
        tidepool.sleep(1000)
      end, { 1, 2 })]]
    assert.same({ 130, "1\n2\n" }, { run.status, run.out })
  end)

  it("that is held for ten seconds causes a warning #plain", function()
    local source = [[
      tidepool.new({ max_workers = 2 }):map(function(n)
        while n == 1 and io.open(arg[1]):read "a" == "" do tidepool.sleep(0.05) end
        print(n)
      end, { 1, 2 })]]
    local log = folder "log"
    assert.equal("1\n2\n", helpers.script(source, nil, log .. " 2>" .. log).out)
    assert.matches("^%C*behind item 1%C*ordered = false }\n$", helpers.read(log))
  end)
end)

describe("a file that is open for writing", function()
  it("is a file to a task, which may only write to it", function()
    local pool <close> = tidepool.new()
    local file <close> = io.tmpfile()
    assert.same(
      { "file", true },
      { pool:submit(function() return io.type(file), file:setvbuf "line" end):get() }
    )
    assert.equal(file, pool:submit(function() return file:write "a" end):get())
    for _, method in ipairs { "read", "seek", "close", "lines" } do
      local err = helpers.failure(pool:submit(function() return file[method](file) end))
      assert.matches("^transfer: .*tidepool.move.*tidepool.lines", tostring(err))
    end
    contains(helpers.failure(pool:submit(io.close, file)), "tidepool.move")
  end)

  it("gets whole lines outside a map", function()
    local pool <close> = tidepool.new { max_workers = 4 }
    local file <close>, futures = io.tmpfile(), {}
    for number = 1, 8 do
      futures[number] = pool:submit(function()
        for _ = 1, 2000 do
          file:write(number):write " and ":write(number, "\n")
        end
      end)
    end
    tidepool.all(futures)
    file:seek "set"
    assert.same({ "", 16000 }, { file:read("a"):gsub("(%d) and %1\n", "") })
  end)

  it("stays open for a task after it is collected, but not after it is closed", function()
    local folder <close> = helpers.folder()
    local pool <close> = tidepool.new()
    local gate <close> = helpers.gate()
    local function write_later(file)
      return pool:submit(function() gate.pass(file):write("late\n"):flush() end)
    end
    local closed = io.open(folder "closed", "w")
    local futures = { write_later(io.open(folder "dropped", "w")), write_later(closed) }
    closed:close()
    collectgarbage()
    gate.open()
    futures[1]:get()
    assert.equal("late\n", helpers.read(folder "dropped"))
    contains(helpers.failure(futures[2]), "it has been closed")
  end)

  it("may be a command's input, and can still be moved", function()
    local folder <close> = helpers.folder()
    local pool <close> = tidepool.new()
    local pipe, file = io.popen("cat >" .. folder "piped", "w"), io.open(folder "moved", "w")
    pool:map(function(item) pipe:write(item, file:write(item) and "") end, { 1, 2, 3 })
    assert.is_true(pipe:close())
    assert.is_true(
      pool:submit(function(own) return own:write(4):close() end, tidepool.move(file)):get()
    )
    assert.same({ "123", "1234" }, { helpers.read(folder "piped"), helpers.read(folder "moved") })
  end)

  it("does not enter a sandbox #needs_own_executor", function()
    local pool <close> = tidepool.new { sandbox = true }
    local file <close> = io.tmpfile()
    contains(helpers.transfer_refusal(pool, type, file), "a file cannot be sent")
  end)
end)
