local helpers = require "spec.helpers"
local socket = require "socket"
local tidepool = require "tidepool"
local unix = require "socket.unix"

local function file_with(text)
  local file = io.tmpfile()
  file:write(text):seek "set"
  return file
end

local function connected_pair()
  local listener = assert(socket.bind("127.0.0.1", 0))
  local client = assert(socket.connect("127.0.0.1", (select(2, listener:getsockname()))))
  local served = assert(listener:accept())
  listener:close()
  client:settimeout(60)
  return client, served
end

local function read_line(source) return source:read "l" end

describe("tidepool.move", function()
  local pool
  before_each(function() pool = tidepool.single() end)
  after_each(function() pool:close() end)

  it("hands a file over with its position, and closes it here", function()
    local file = file_with "one\ntwo\nthree\n"
    assert.equal("one", file:read "l")
    local line, back = pool
      :submit(function(mine) return mine:read "l", tidepool.move(mine) end, tidepool.move(file))
      :get()
    assert.same({ "two", "closed file", "three" }, { line, io.type(file), back:read "l" })
    assert.is_true(back:close())
  end)

  it("loses nothing that was written but not yet flushed", function()
    local folder <close> = helpers.folder()
    local file, channel = io.open(folder "out", "w"), tidepool.channel()
    channel:send { file = tidepool.move(file:write "script, ") }
    pool:submit(function() channel:receive().file:write "task" end):get()
    assert.equal("script, task", helpers.read(folder "out"))
  end)

  it("hands a TCP socket over with its timeout and unread data", function()
    local client, served = connected_pair()
    client:send "one\ntwo\n"
    served:settimeout(12)
    assert.equal("one", served:receive())
    local timeout = pool:submit(function(mine)
      mine:send(mine:receive() .. "!\n")
      return (mine:gettimeout())
    end, tidepool.move(served))
    assert.same({ 12, "two!", -1 }, { timeout:get(), client:receive(), served:getfd() })
    assert.equal("closed", select(2, client:receive()))
  end)

  it("hands over a Unix socket, and one that listens", function()
    local folder <close> = helpers.folder()
    local listener, client = unix.stream(), unix.stream()
    assert(listener:bind(folder "socket") and listener:listen() and client:connect(folder "socket"))
    local function accept(mine) return tidepool.move(mine:accept()) end
    pool:submit(accept, tidepool.move(listener)):get():send "hello\n"
    assert.equal("hello", client:receive())
  end)

  it("closes what nobody receives", function()
    local gate <close> = helpers.gate()
    pool:submit(gate.pass)
    gate.await_arrivals(1)
    for _, drop in ipairs {
      function(moved) pool:submit(print, moved):cancel() end,
      function(moved) tidepool.channel():send(moved) end,
      function() end,
    } do
      local client, served = connected_pair()
      drop(tidepool.move(served))
      collectgarbage()
      collectgarbage()
      assert.equal("closed", select(2, client:receive()))
    end
  end)

  it("delivers once: a retry or a second get is a transfer error", function()
    local retrying = pool:with { retries = 1, retry_delay = 0 }
    local err = helpers.failure(retrying:submit(error, tidepool.move(file_with "")))
    assert.equal("transfer", err.kind)
    helpers.contains(err.message, "only once")
    local future = pool:submit(function() return tidepool.move(io.tmpfile()) end)
    assert.equal("file", io.type(future:get()))
    assert.equal("transfer", helpers.raised(future.get, future).kind)
  end)

  it("can be tried again after a refusal", function()
    local moved, closed = tidepool.move(file_with "kept\n"), tidepool.single()
    closed:close()
    assert.equal("rejected", helpers.raised(closed.submit, closed, read_line, moved).kind)
    helpers.transfer_refusal(pool, read_line, moved, coroutine.create(print))
    assert.equal("kept", pool:submit(read_line, moved):get())
  end)

  it("gives each item of a map its own file", function()
    local files = {}
    for index = 1, 50 do
      files[index] = tidepool.move(file_with(index))
    end
    assert.equal("50", pool:map(read_line, files)[50])
  end)

  it("refuses what it cannot move, and leaves it usable", function()
    local pipe <close>, closed = io.popen "echo piped", io.tmpfile()
    closed:close()
    helpers.refuses("closed", tidepool.move, closed)
    helpers.refuses("standard stream", tidepool.move, io.stdout)
    helpers.refuses("pipe", tidepool.move, pipe)
    helpers.refuses("TCP or Unix", tidepool.move, socket.udp())
    helpers.refuses("not open", tidepool.move, socket.tcp())
    helpers.refuses("TCP or Unix", tidepool.move, {})
    assert.equal("piped", pipe:read "l")
  end)
end)

describe("dropped futures that hold moved files #plain", function()
  it("are collected before descriptors run out, however large the script's state is", function()
    local source = [[
      local pool <close>, ballast = tidepool.single(), ("x"):rep(50 << 20)
      for _ = 1, 1000 do
        local future = pool:submit(function() return tidepool.move(assert(io.open "/dev/null")) end)
        assert(future:wait() and future:status() == "done" and ballast)
      end
    ]]
    assert.same(
      { status = 0, out = "", err = "" },
      helpers.script(source, "ulimit -n 200; " .. helpers.host)
    )
  end)
end)
