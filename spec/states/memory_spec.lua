local helpers = require "spec.helpers"

-- Each loop goes through 300 MB or more. `make bench` has the figures.
describe("in a 200 MB address space #plain #needs_one_process", function()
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

describe("a small stack #plain #needs_pool_in_task", function()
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

describe("a 300 MB address space #plain #needs_one_process", function()
  it("is enough for 5,000 blocking tasks on a pool with no cap", function()
    local result = helpers.script(
      [[
      local pool <close>, gate, futures = tidepool.new { max_workers = math.huge }, tidepool.channel(), {}
      for i = 1, 5000 do futures[i] = pool:submit(function() return gate:receive() or i end) end
      gate:close()
      local workers = pool:stats().peak_workers -- far fewer fit if malloc reserves heaps for them
      print(tidepool.all(futures)[5000], workers > 95 and workers < 150)
    ]],
      "ulimit -v 300000; " .. helpers.host
    )
    assert.same({ status = 0, out = "5000\ttrue\n", err = "" }, result)
  end)
end)
