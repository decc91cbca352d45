local helpers = require "spec.helpers"
local tidepool = require "tidepool"

describe("a store", function()
  local store, pool
  before_each(function()
    store, pool = tidepool.store(), tidepool.fixed(4)
  end)
  after_each(function() pool:close() end)

  it("acts as a Lua table does under seeded random calls", function()
    local keys =
      { "1", 1, 1.0, 1.5, true, false, "", "a\0b", "a", 0, -0.0, 2 ^ 53, math.mininteger }
    local values, model = { 7, 0.5, false, "text", { 1, { 2 } } }, {}
    math.randomseed(11)
    for _ = 1, 3000 do
      local key = keys[math.random(#keys + 1)] or math.random(300)
      local value, action = values[math.random(#values + 1)], math.random(3)
      if action == 1 then
        store:set(key, value)
        model[key] = value
      elseif action == 2 and value ~= nil then
        assert.equal(model[key] == nil, store:claim(key, value))
        if model[key] == nil then model[key] = value end
      elseif model[key] == nil or math.type(model[key]) then
        model[key] = (model[key] or 0) + 2
        assert.equal(tostring(model[key]), tostring(store:add(key, 2)))
      end
      assert.same(model[key], store:get(key))
    end
    assert.same(model, store:snapshot())
    assert.equal(require("pl.tablex").size(model), #store)
  end)

  it("copies values in and out", function()
    local list = { 1 }
    store:set("list", list)
    list[1], store:get("list")[1] = 2, 3
    assert.same({ 1 }, store:get "list")
  end)

  it("loses no addition, and lets one task win each claim", function()
    local shared = store
    local wins = pool:map(function(worker)
      local won = 0
      for key = 1, 2000 do
        shared:add "sum"
        shared:set("latest", { worker })
        won = won + (shared:claim(key, worker) and #shared:get "latest" or 0)
      end
      return won
    end, helpers.range(4))
    assert.same({ 8000, 2000 }, { store:get "sum", wins[1] + wins[2] + wins[3] + wins[4] })
  end)

  it("is itself when it comes back, and works in a sandbox", function()
    local sandbox <close> =
      tidepool.single { sandbox = true, isolation = os.getenv "ISOLATION" or "state" }
    assert.equal(store, sandbox:submit(function(s) return s:add "n" and s end, store):get())
    assert.equal(1, store:get "n")
  end)

  it("refuses bad input by its cause, and keeps what it had", function()
    store:set("key", "text")
    helpers.refuses("key must be", store.set, store, {}, 1)
    helpers.refuses("got nan", store.get, store, 0 / 0)
    helpers.refuses("got nil", store.get, store, nil)
    helpers.refuses("'key': its value is not a number", store.add, store, "key")
    helpers.refuses("number expected", store.add, store, "other", "1")
    helpers.refuses("nil cannot claim", store.claim, store, "other")
    assert.equal("transfer", helpers.raised(store.set, store, "key", coroutine.create(print)).kind)
    assert.same({ key = "text" }, store:snapshot())
  end)
end)
