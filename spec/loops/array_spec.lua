local helpers = require "spec.helpers"
local tidepool = require "tidepool"

describe("an array", function()
  for name, case in pairs {
    f64 = { "d", { 0.1, -math.huge }, {} },
    f32 = { "f", { 0.5, math.huge }, { 1e39 } },
    i64 = { "i8", { math.mininteger, math.maxinteger }, { 0.5, 2 ^ 63 } },
    i32 = { "i4", { -(1 << 31), (1 << 31) - 1 }, { 1 << 31, 0 / 0 } },
    u16 = { "I2", { 0, 65535 }, { -1, 65536 } },
    u8 = { "I1", { 0, 255 }, { -1, 256, 1.5 } },
  } do
    it("of " .. name .. " holds what its type can, and refuses the rest", function()
      local array, format, fitting = tidepool.array(name, 3), case[1], case[2]
      assert.same({ 0, 0, 0 }, array:read(1, #array))
      array[1], array[2] = table.unpack(fitting)
      for _, value in ipairs { "1", true, table.unpack(case[3]) } do
        helpers.refuses("of " .. name .. " cannot hold", function() array[1] = value end)
        helpers.refuses("(at index 2)", array.write, array, 1, { 7, value })
      end
      assert.same(fitting, array:read(1, 2))
      assert.equal(format:rep(2):pack(table.unpack(fitting)), array:bytes(1, 2))
      array:write(2, array:bytes(1, 2))
      assert.same(fitting, { array[2], array[3] })
      assert.equal(3 * format:packsize(), #array:bytes())
    end)
  end

  it("gives nil outside itself, and raises for a write there", function()
    local array = tidepool.array("u16", 2)
    assert.same({}, { array[0], array[3], array[1.5], array.other })
    helpers.refuses("index 3 is outside an array of 2", function() array[3] = 1 end)
    helpers.refuses("indices 2 to 3 are outside", array.write, array, 2, { 1, 2 })
    helpers.refuses("are outside", array.write, array, math.maxinteger, { 1, 2 })
    helpers.refuses("indices 0 to 1 are outside", array.read, array, 0, 1)
    helpers.refuses("3 bytes are not a whole number of u16", array.write, array, 1, "abc")
    helpers.refuses('type must be "f64"', tidepool.array, "double", 1)
    helpers.refuses("length must be a whole number", tidepool.array, "u8", -1)
    assert.equal("memory", helpers.raised(tidepool.array, "f64", 1 << 50).kind)
    assert.same({ {}, "" }, { tidepool.array("u8", 0):read(1, 0), tidepool.array("u8", 0):bytes() })
  end)

  it("fills a list that it is given, and leaves nothing older in it", function()
    local array, into = tidepool.array("u8", 2), { 9, 9, 9 }
    array:write(1, tidepool.share { 1, 2 })
    assert.is_true(array:read(1, 2, into) == into)
    assert.same({ 1, 2 }, into)
  end)

  for _, isolation in ipairs { "state", "process" } do
    it("enters a sandbox under isolation = " .. isolation .. ", which cannot make one", function()
      local pool <close> = tidepool.new { isolation = isolation, sandbox = true }
      local array = tidepool.array("f64", 50)
      pool:map(function(i) array[i] = i / 2 end, tidepool.range(1, 50))
      assert.equal(25, array[50])
      helpers.contains(
        helpers.failure(pool:submit(tidepool.array, "u8", 1)),
        "not allowed in a sandbox"
      )
      local ok, value = pool:submit(function() return array end):result()
      assert.is_true(ok and value == array or value.kind == "transfer")
    end)
  end

  it("that a worker process has made outlives it", function()
    local pool = tidepool.single { isolation = "process" }
    local array = pool:submit(tidepool.array, "i64", 1):get()
    pool:submit(function() array[1] = 7 end):get()
    pool:close()
    assert.equal(7, array[1])
  end)

  it("leaves descriptors for files, and says so if it then cannot cross #plain", function()
    local source = [[
      local arrays = {}
      for i = 1, 500 do arrays[i] = tidepool.array("u8", 1) end
      local pool = tidepool.new { isolation = "process" }
      print(assert(io.tmpfile()) and pool:submit(function(a) return #a end, arrays[1]):get())
      print(select(2, pool:submit(print, arrays[500]):result()))
      print(#pool:with({ batch = true }):map(math.abs, tidepool.range(1, 100)))
    ]]
    local run = helpers.script(source, "ulimit -n 100; " .. helpers.host)
    assert.matches("^1\ntransfer: .*descriptors were short.*\n100\n$", run.out)
  end)
end)

describe("store:update", function()
  it("gives the new value, removes a key for nil, and changes nothing if fn raises", function()
    local store = tidepool.store()
    assert.same({ 1 }, store:update("k", function(old) return { old or 1 } end))
    assert.has_error(function() store:update("k", error) end)
    assert.same({ 1 }, store:get "k")
    assert.is_nil(store:update("k", function() return nil end))
    assert.equal(0, #store)
  end)

  it("calls fn again if anything has come in between", function()
    for _, interfere in ipairs { "add", "set" } do
      local store, seen = tidepool.store(), {}
      store:set("n", 1)
      store:update("n", function(old)
        seen[#seen + 1] = old
        if #seen == 1 then store[interfere](store, "n", interfere == "add" and 4 or 5) end
        return old * 2
      end)
      assert.same({ { 1, 5 }, 10 }, { seen, store:get "n" })
    end
  end)
end)
