local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure, raised, refuses = helpers.failure, helpers.raised, helpers.refuses

describe("a channel", function()
  local pool
  before_each(function() pool = tidepool.cached() end)
  after_each(function() pool:close() end)

  it("is a FIFO of copies, unbounded by default", function()
    local channel, list = tidepool.channel(), { 1 }
    assert.is_true(channel:send(list))
    list[1] = 2
    channel:send(false)
    assert.equal(2, #channel)
    assert.same({ { 1 }, false }, helpers.drain(channel))
    assert.same({ nil, "timeout" }, { channel:receive(0) })
  end)

  it("refuses nil, what cannot travel, and a bad capacity", function()
    local channel = tidepool.channel(math.huge)
    refuses("nil cannot be sent", channel.send, channel, nil)
    refuses(
      "message.x: a coroutine cannot be sent on a channel",
      channel.send,
      channel,
      { x = coroutine.running() }
    )
    for _, capacity in ipairs { -1, 1.5, "2" } do
      refuses("capacity", tidepool.channel, capacity)
    end
  end)

  it("holds senders back at its capacity", function()
    local channel = tidepool.channel(1)
    channel:send(1)
    assert.same({ nil, "timeout" }, { channel:send(2, 0.01) })
    local sender = pool:submit(function() return channel:send(3) end)
    assert.is_false(sender:wait(0.02))
    assert.same({ 1, true, 3 }, { channel:receive(), sender:get(), channel:receive() })
  end)

  it("hands over directly at capacity 0", function()
    local channel = tidepool.channel(0)
    assert.same({ nil, "timeout" }, { channel:send(1, 0) })
    local receiver = pool:submit(function() return channel:receive() end)
    helpers.eventually(function() return channel:send(2, 0) end)
    assert.same({ 2, 0 }, { receiver:get(), #channel })
  end)

  it("drains after a close, and wakes everyone", function()
    local channel, empty = tidepool.channel(1), tidepool.channel()
    channel:send "kept"
    local sender = pool:submit(function() channel:send "late" end)
    local receiver = pool:submit(function() return empty:receive() end)
    assert.is_false(sender:wait(0.02))
    do
      local _ <close> = channel
      empty:close()
    end
    channel:close "a second close changes nothing"
    assert.equal("closed", failure(sender).kind)
    assert.same({ nil, "closed" }, { receiver:get() })
    assert.same({ "kept", nil, "closed" }, { channel:receive(), channel:receive() })
  end)

  it("raises the error that it was closed with, once drained", function()
    local channel = tidepool.channel()
    channel:send(1)
    channel:close { message = "broke" }
    local err = raised(channel.send, channel, 2)
    assert.same({ "closed", { message = "broke" } }, { err.kind, err.value })
    assert.equal(1, channel:receive())
    refuses("closed by an error: broke", channel.receive, channel)
    refuses("broke", tidepool.select, { tidepool.channel(), channel })

    local other = tidepool.channel()
    other:close { message = "stays", io.tmpfile() }
    refuses("stays", other:each())
  end)

  it("raises that error through the last handle to it", function()
    local function closed()
      local channel = tidepool.channel()
      channel:close(setmetatable({}, {
        __tostring = function() return "broken" end,
        __transfer = function()
          return function(text)
            collectgarbage()
            collectgarbage()
            return text
          end,
            "kept"
        end,
      }))
      return channel
    end
    assert.equal("kept", helpers.raised(function() closed():receive() end).value)
  end)

  it("stops both ends of a pipeline whose middle stage raises", function()
    local raw, cooked = tidepool.channel(1), tidepool.channel(1)
    local first = pool:submit(function()
      for i = 1, math.huge do
        raw:send(i)
      end
    end)
    local middle = pool:submit(function()
      local input <close> = raw
      local output <close> = cooked
      for value in input:each() do
        output:send(value < 5 and value or error("bad five", 0))
      end
    end)
    local got = {}
    local err = raised(function()
      for value in cooked:each() do
        got[value] = value
      end
    end)
    assert.same({ 1, 2, 3, 4 }, got)
    for _, stop in ipairs { err, failure(first) } do
      assert.same({ "closed", "bad five" }, { stop.kind, stop.value })
    end
    assert.equal("error", failure(middle).kind)
  end)

  it("is selected from, fairly, until all are closed", function()
    local one, other = tidepool.channel(), tidepool.channel()
    assert.same({ nil, "timeout" }, { tidepool.select({ one, other }, 0.01) })
    pool:after(0.01, function() other:send "x" end)
    local channel, value = tidepool.select { one, other }
    assert.is_true(rawequal(other, channel) and value == "x")
    for i = 1, 100 do
      one:send(i)
      other:send(i)
    end
    for _ = 1, 100 do
      tidepool.select { one, other }
    end
    assert.is_true(#one > 10 and #other > 10)
    helpers.drain(one)
    helpers.drain(other)
    one:close()
    assert.same({ nil, "timeout" }, { tidepool.select({ one, other }, 0) })
    other:close()
    assert.same({ nil, "closed" }, { tidepool.select { one, other } })
    refuses("item 2 is a number", tidepool.select, { one, 2 })
    refuses("at least one", tidepool.select, {})
  end)

  it("gives no message to a receiver that was cancelled while it waited", function()
    for _ = 1, 50 do
      local channel = tidepool.channel()
      local doomed = pool:submit(function() return channel:receive() end)
      local survivor = pool:after(0.001, function() return channel:receive() end)
      assert.is_false(doomed:wait(0.002))
      doomed:cancel()
      channel:send "once"
      assert.equal("once", survivor:get(60))
    end
  end)

  for _, capacity in ipairs { 0, 2, math.huge } do
    it(
      "delivers exactly once, in order per sender, under races at capacity " .. capacity,
      function()
        local channel, idle = tidepool.channel(capacity), tidepool.channel()
        local sent_log, got_log = tidepool.channel(), tidepool.channel()
        -- A cancel lands between any two instructions, so each call's result is kept by C code.
        local function sender(id)
          math.randomseed(id)
          local results = {}
          _G.kept = setmetatable({}, { __gc = function() sent_log:send { id, results } end })
          local attempts = setmetatable({}, {
            __index = function(_, n) return channel:send(id * 1e6 + n, math.random(0, 2) * 1e-4) end,
          })
          table.move(attempts, 1, 400, 1, results)
        end
        local function receiver(id)
          local got = {}
          _G.kept = setmetatable({}, { __gc = function() got_log:send(got) end })
          local take = id % 2 == 0 and function() return channel:receive(1e-4) end
            or function() return channel:receive() end
          if id % 3 == 0 then tidepool.select({ idle }, 1e-4) end
          table.move(setmetatable({}, { __index = take }), 1, 300, 1, got)
        end
        math.randomseed(7)
        local senders, receivers = {}, {}
        for id = 1, 24 do
          senders[id], receivers[id] = pool:submit(sender, id), pool:submit(receiver, id)
          tidepool.sleep(math.random() * 2e-3)
          for _, group in ipairs { senders, receivers } do
            if math.random(2) == 1 then group[math.random(id)]:cancel() end
          end
        end
        for _, future in ipairs(senders) do
          future:wait()
        end
        channel:close()
        pool:wait_idle()

        local expected, received = {}, {}
        for _, entry in ipairs(helpers.drain(sent_log)) do
          for n in pairs(entry[2]) do
            expected[entry[1] * 1e6 + n] = 1
          end
        end
        for _, got in ipairs { helpers.drain(channel), table.unpack(helpers.drain(got_log)) } do
          local last = {}
          for place = 1, math.max(300, #got) do
            local value = got[place]
            if value then
              assert(value > (last[value // 1e6] or 0), "out of order")
              last[value // 1e6], received[value] = value, (received[value] or 0) + 1
            end
          end
        end
        assert.is_not_nil(next(expected))
        assert.same(expected, received)
      end
    )
  end

  it("is freed without recursion at the end of a long chain #needs_pool_in_task", function()
    local channel = tidepool.channel()
    for _ = 1, 100000 do
      local outer = tidepool.channel()
      outer:send(channel)
      channel = outer
    end
    collectgarbage()
    assert.equal(1, pool:submit(function() return #channel end):get())
  end)

  it("draws one warning, naming max_workers, when its waiters starve the pool", function()
    local folder <close> = helpers.folder()
    local run = helpers.script(
      [[
      local pool <close>, channel = tidepool.single { name = "narrow" }, tidepool.channel()
      pool:submit(function() channel:receive() end)
      pool:submit(function() channel:send(1) end)
      repeat tidepool.sleep(0.05) until io.open(...):read "a" ~= ""
      pool:shutdown_now()
    ]],
      nil,
      ("%s 2>%s"):format(folder "err", folder "err")
    )
    assert.equal(0, run.status)
    assert.matches(
      "^tidepool: pool 'narrow' is starved[^\n]*max_workers[^\n]*\n$",
      helpers.read(folder "err")
    )
  end)
end)
