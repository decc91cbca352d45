local helpers = require "spec.helpers"

-- Each loop goes through 300 MB or more. `make bench` has the figures.
describe("in a 200 MB address space #plain", function()
  local limited = "ulimit -v 200000; "

  for case in pairs(require "leaks") do
    it("a loop of " .. case:gsub("_", " ") .. " stays level", function()
      local interpreters = case == "channels" and helpers.interpreters or { helpers.host }
      for _, interpreter in pairs(interpreters) do
        local source = ("dofile('spec/fixtures/leaks.lua').%s()"):format(case)
        assert.same(
          { status = 0, out = "", err = "" },
          helpers.script(source, limited .. interpreter)
        )
      end
    end)
  end

  it("tasks run again once a channel that filled it is collected", function()
    for _, size in ipairs { 1000, 1e6 } do
      local run = helpers.script(
        [[
        local pool, channel, text = tidepool.new(), tidepool.channel(), ("x"):rep(math.tointeger(...))
        pool:submit(type, 1):get()
        assert(not pcall(function() while true do channel:send(text) end end))
        channel = nil
        collectgarbage()
        print(pool:map(type, { 1, 2, 3 })[3], tidepool.new():submit(string.rep, "x", 5e6):get() ~= nil)
      ]],
        limited .. helpers.host,
        size
      )
      assert.same({ status = 0, out = "number\ttrue\n", err = "" }, run)
    end
  end)
end)

describe("a small stack #plain", function()
  it("fails the subtask that it has no room for, and says why", function()
    local run = helpers.script(
      [[
      local pool, gate <close> = tidepool.single { queue_limit = 0, on_full = "caller" }, tidepool.channel()
      pool:submit(function() gate:receive() end)
      local function nest(depth) return depth == 0 and "bottom" or pool:submit(nest, depth - 1):get() end
      print(nest(3), select(2, pcall(nest, 150)))
    ]],
      "ulimit -s 256; " .. helpers.host
    )
    assert.matches("^bottom\t.*too little stack left", run.out)
  end)
end)
