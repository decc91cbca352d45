local helpers = require "spec.helpers"

-- Each workload runs in stock Lua and in a task, and must print the same.
local function in_stock_lua(name)
  return helpers.shell(
    ("%s -e 'dofile(\"spec/fixtures/workloads.lua\").%s()'"):format(helpers.stock_lua, name)
  )
end

local function in_a_task(name)
  return helpers.script(
    ([[local pool <close> = tidepool.single()
    for _ = 1, 2 do pool:submit(dofile("spec/fixtures/workloads.lua").%s):get() end]]):format(
      name
    )
  )
end

describe("a task, beside stock Lua,", function()
  for name in pairs(dofile "spec/fixtures/workloads.lua") do
    it("gives the same output for " .. name, function()
      local stock, task = in_stock_lua(name), in_a_task(name)
      assert.same({ 0, "" }, { stock.status, stock.err })
      assert.is_true(#stock.out > 20)
      assert.same({ status = 0, out = stock.out:rep(2), err = "" }, task)
    end)
  end
end)
