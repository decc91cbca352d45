local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure, raised = helpers.failure, helpers.raised

describe("waiting for several futures", function()
  local pool
  before_each(function() pool = tidepool.new { max_workers = 4 } end)
  after_each(function() pool:close() end)

  local function never() return pool:submit(tidepool.sleep, math.huge) end

  it("all gives first results in order", function()
    local twice = pool:submit(math.modf, 1.5)
    assert.same({ 3, 1, 1 }, tidepool.all { pool:after(0.01, math.abs, 3), twice, twice })
    assert.same({}, tidepool.all {})
  end)

  it("all raises a failure without waiting for earlier futures, and cancels them", function()
    local slow = never()
    local err = raised(tidepool.all, { slow, pool:submit(error, "bad") })
    assert.same({ "bad", 2 }, { err.message, err.index })
    assert.equal("cancelled", failure(slow).kind)
  end)

  it("any gives all results of the first success, and cancels the rest", function()
    local slow = never()
    assert.same(
      { 1, 0.5 },
      { tidepool.any { pool:submit(error), slow, pool:after(0.01, math.modf, 1.5) } }
    )
    assert.equal("cancelled", failure(slow).kind)
    assert.equal(
      "bad (1 other has failed too: bad)",
      raised(tidepool.any, { pool:submit(error, "bad"), pool:submit(error, "bad") }).message
    )
  end)

  for _, name in ipairs { "all", "any" } do
    it(name .. " cancels and raises `pending` at its timeout", function()
      local slow = never()
      assert.equal("pending", raised(tidepool[name], { slow }, 0.01).kind)
      assert.equal("cancelled", failure(slow).kind)
    end)
  end

  it("as_completed yields each as it finishes, and leaves the rest at a timeout", function()
    local turns, futures, order = {}, {}, {}
    for index = 1, 3 do
      turns[index] = tidepool.channel()
      futures[index] = pool:submit(function(turn) turn:receive() end, turns[index])
    end
    turns[3]:close()
    for future, index in tidepool.as_completed(futures) do
      assert.equal(futures[index], future)
      order[#order + 1] = index
      turns[index % 3 + 1]:close()
    end
    assert.same({ 3, 1, 2 }, order)

    local slow = never()
    assert.equal("pending", raised((tidepool.as_completed({ slow }, 0.01))).kind)
    assert.is_true(slow:cancel())
  end)

  it("names what is not a list of futures", function()
    local future = pool:submit(type, 1)
    helpers.refuses("list of futures (got userdata)", tidepool.all, future)
    helpers.refuses("[2] is a number", tidepool.any, { future, 2 })
    helpers.refuses("no holes", tidepool.as_completed, { future, nil, future })
    helpers.refuses("at least one", tidepool.any, {})
  end)

  describe("through an inbox", function()
    local function is_readable(inbox)
      local descriptor = inbox:pollfd()
      return #require("socket").select({ { getfd = function() return descriptor end } }, nil, 0)
        == 1
    end

    it("has a descriptor that is readable just while a future can be taken", function()
      local gate <close> = helpers.gate()
      local inbox <close> = tidepool.inbox()
      local future = inbox:add(pool:submit(gate.pass))
      assert.same({ false, 1 }, { is_readable(inbox), #inbox, inbox:take() })
      gate.open()
      helpers.eventually(function() return is_readable(inbox) end)
      assert.is_true(rawequal(future, inbox:take()))
      assert.same({ false, 0 }, { is_readable(inbox), #inbox })
      helpers.refuses("takes futures", inbox.add, inbox, 1)
    end)

    for loop, source in pairs {
      luv = [[
        local uv = require "luv"
        local poll = uv.new_poll(inbox:pollfd())
        poll:start("r", function()
          for future in inbox.take, inbox do sum = sum + future:get() end
          if #inbox == 0 then poll:close() end
        end)
        uv.run()]],
      cqueues = [[
        local cqueues = require "cqueues"
        assert(cqueues.new():wrap(function()
          while #inbox > 0 do
            cqueues.poll(inbox)
            for future in inbox.take, inbox do sum = sum + future:get() end
          end
        end):loop())]],
    } do
      it("drives a " .. loop .. " loop", function()
        local run = helpers.script([[
          local pool, inbox, sum = tidepool.new(), tidepool.inbox(), 0
          for i = 1, 10 do inbox:add(pool:after(i / 1000, math.abs, i)) end
        ]] .. source .. " print(sum)", helpers.stock_lua)
        assert.same({ "55\n", "" }, { run.out, run.err })
      end)
    end
  end)
end)
