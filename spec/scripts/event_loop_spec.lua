local helpers = require "spec.helpers"
local tidepool = require "tidepool"

describe("a descriptor that cqueues has polled", function()
  it("may be closed, or collected, and its number used again", function()
    local run = helpers.script [[
      local cqueues = require "cqueues"
      local pool <close>, loop = tidepool.new(), cqueues.new()
      loop:wrap(function()
        for i = 1, 3 do
          local inbox <close> = tidepool.inbox()
          inbox:add(pool:submit(math.abs, -i))
          io.write(cqueues.poll(inbox):take():get())
        end
        for i = 4, 6 do
          collectgarbage()
          local channel = tidepool.channel()
          pool:submit(function() channel:send(i) end):get()
          io.write(cqueues.poll(channel):receive())
        end
      end)
      assert(loop:loop())
    ]]
    assert.same({ status = 0, out = "123456", err = "" }, run)
  end)
end)

describe("a channel's descriptor", function()
  local function is_readable(channel, timeout)
    local watched = { getfd = function() return channel:pollfd() end }
    return #require("socket").select({ watched }, nil, timeout or 0) == 1
  end

  it("is readable exactly while receive would not block", function()
    local channel = tidepool.channel()
    channel:send(1)
    channel:send(2)
    for _ = 1, 2 do
      assert.is_true(is_readable(channel))
      channel:receive()
    end
    assert.is_false(is_readable(channel))
    channel:close()
    assert.is_true(is_readable(channel))
  end)

  it("shows a waiting sender, and works with cqueues", function()
    local pool <close>, channel = tidepool.new(), tidepool.channel(0)
    local cqueues = require "cqueues"
    local loop, received = cqueues.new(), nil
    loop:wrap(function() received = cqueues.poll(channel):receive(0) end)
    pool:submit(function() channel:send "hello" end)
    assert(loop:loop(60))
    assert.equal("hello", received)
    assert.is_false(is_readable(channel))
  end)
end)
