local helpers = require "spec.helpers"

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
