local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local refuses = helpers.refuses

describe("a shared table", function()
  local long = ("k"):rep(15)
  local function sample()
    return {
      "a",
      false,
      2.5,
      { deep = { long } },
      [6] = 6,
      [0] = -0.0,
      [1.5] = math.mininteger,
      [true] = "",
      [""] = "a\0b",
      [long] = 1,
      [long .. "2"] = 2,
      null = require("probe").null,
    }
  end

  it("reads as the table does, in the script and in a task", function()
    local function check(shared, plain)
      local visited, items = 0, 0
      for key, value in pairs(shared) do
        visited = visited + 1
        if key ~= 4 and (value ~= plain[key] or shared[key] ~= value) then return key end
      end
      for _ in ipairs(shared) do
        items = items + 1
      end
      return {
        visited,
        items,
        #shared,
        shared[4].deep[1],
        shared[1.0],
        type(shared),
        shared[5],
        shared[{}],
        shared[long .. "3"],
        shared[0 / 0],
      }
    end
    local pool <close>, shared = tidepool.new(), tidepool.share(sample())
    local expected = { 12, 4, 4, long, "a", "userdata" }
    assert.same(expected, check(shared, sample()))
    assert.same(expected, pool:submit(check, shared, sample()):get())
  end)

  it("is frozen at the call, at every depth", function()
    local plain = { list = { 1 } }
    local shared = tidepool.share(plain)
    plain.list[1] = 2
    assert.equal(1, shared.list[1])
    refuses("read-only", function() shared.new = 1 end)
    refuses("read-only", function() shared.list[1] = 1 end)
    assert.equal(shared, tidepool.share(shared))
  end)

  it("keeps cycles and shared parts, at any depth, and copies back", function()
    local plain = sample()
    plain.self, plain.again = plain, plain[4]
    local shared = tidepool.share(plain)
    assert.is_true(shared.self == shared and shared.again == shared[4] and shared ~= shared[4])
    assert.is_true(require("graphs").are_alike(plain, tidepool.copy(shared)))
    local nested = { "end" }
    for _ = 1, 100000 do
      nested = { nested }
    end
    assert.is_true(require("graphs").are_alike(nested, tidepool.copy(tidepool.share(nested))))
  end)

  it("finds every key of a large table, from a part that outlives the whole", function()
    local plain = {}
    for i = 1, 20000 do
      plain[("%x"):rep(i % 6 + 1):format(i, i, i, i, i, i) .. "-" .. i], plain[-i] = i, i
    end
    local part = tidepool.share({ part = plain }).part
    collectgarbage()
    for key, value in pairs(plain) do
      assert(part[key] == value, key)
    end
  end)

  it("takes only plain data, and gives the path of anything else", function()
    refuses("the table.a[1]: a function cannot be shared", tidepool.share, { a = { print } })
    refuses("a table with a metatable", tidepool.share, { setmetatable({}, {}) })
    refuses("a table used as a key", tidepool.share, { [{}] = 1 })
    refuses("table expected", tidepool.share, "text")
    refuses("tidepool.shared expected", tidepool.copy, {})
  end)

  it("of 20 MB is read in place by 1,000 tasks that may not hold a tenth of it", function()
    local rows = {}
    for i = 1, 20000 do
      rows[i] = ("%08d"):format(i):rep(125)
    end
    local pool <close>, shared =
      tidepool.new { max_workers = 16, memory_limit = 2e6 }, tidepool.share(rows)
    assert.same(
      helpers.range(1000),
      pool:map(function(i) return tonumber(shared[i]:sub(-8)) end, helpers.range(1000))
    )
  end)
end)
