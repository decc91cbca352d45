local helpers = require "spec.helpers"

local MODULE = [[
local M = {}
function M.plain() return "plain" end
function M.secure() return "secure" end
function M.say(word) return function() return word end end
M.yes, M.no, M.OPEN, M.SHUT = M.say "yes", M.say "no", setmetatable({}, {}), setmetatable({}, {})
M.Cat, M.Dog = { sound = function() return "mew" end }, { sound = function() return "woof" end }
M.Cat.__index, M.Dog.__index = M.Cat, M.Dog
M.current, M.answer, M.DOOR, M.Animal = M.plain, M.no, M.OPEN, M.Cat
return M
]]

-- Each changes the module, and then gives what it hands over and what that must yield.
local changes = {
  ["a function under a second name"] = { "M.current = M.secure", "M.secure", "secure" },
  ["the script's closure in a field"] = {
    "local word = 'mine' function M.current() return word end",
    "M.current",
    "mine",
  },
  ["the script's closure in a new field"] = {
    "function M.added() return 'added' end",
    "M.added",
    "added",
  },
  ["the script's class in a field"] = {
    "M.Animal = { sound = function() return 'moo' end } M.Animal.__index = M.Animal",
    "function(cow) return cow:sound() end, setmetatable({}, M.Animal)",
    "moo",
  },
  ["a closure of the same code"] = { "M.answer = M.yes", "M.yes", "yes" },
  ["a class under a second name"] = {
    "M.Animal = M.Dog",
    "function(dog) return dog:sound() end, setmetatable({}, M.Dog)",
    "woof",
  },
  ["a sentinel under a second name"] = {
    "M.DOOR = M.SHUT",
    "function(door) return door == M.SHUT end, M.SHUT",
    "true",
  },
  ["two functions that changed places"] = {
    "M.plain, M.secure = M.secure, M.plain",
    "M.plain",
    "secure",
  },
  ["a wrapper around the original"] = {
    "local inner = M.secure function M.secure() return inner():upper() end",
    "M.secure",
    "SECURE",
  },
  ["a standard function under a second name"] = {
    "math.ceil = math.floor",
    "math.floor, 1.5",
    "1",
  },
}

local function run(source, interpreter)
  local folder <close> = helpers.folder()
  helpers.write(folder "mine.lua", MODULE)
  helpers.write(folder "job.lua", "package.path = ... " .. source)
  local command = "%s %s %s"
  return helpers.shell(command:format(interpreter, folder "job.lua", helpers.quote(folder "?.lua")))
end

local SUBMIT =
  " local ok, value = tidepool.new():submit(%s):result() print(ok and value or value.kind)"

describe("what was handed over is what arrives:", function()
  it("each new closure, with its own code and upvalues, while others are collected", function()
    local pool <close> = require("tidepool").single()
    for i = 1, 300 do
      local make = load(
        ("local a = ... return function() return a + %d end, function() return a - %d end"):format(
          i,
          i
        )
      )
      for a = 1, 2 do
        local plus, minus = make(a)
        assert.same({ a + i, a - i }, { pool:submit(plus):get(), pool:submit(minus):get() })
      end
      if i % 20 == 0 then collectgarbage() end
    end
  end)

  for name, change in pairs(changes) do
    local source = 'local M = require "mine" ' .. change[1]
    local load_tidepool, submit = ' local tidepool = require "tidepool" ', SUBMIT:format(change[2])

    it(name, function()
      for _, interpreter in ipairs { helpers.host, helpers.stock_lua } do
        assert.equal(change[3] .. "\n", run(load_tidepool .. source .. submit, interpreter).out)
      end
    end)

    it(name .. ", in a task that makes a subtask", function()
      local task = "tidepool.new():submit(function() %s end):get()"
      local result = run(load_tidepool .. task:format(source .. submit), helpers.host)
      assert.equal(change[3] .. "\n", result.out)
    end)

    it(name .. ", if the change came before tidepool was loaded", function()
      local result = run(source .. load_tidepool .. submit, helpers.stock_lua)
      assert.equal(change[3] .. "\n", result.out)
    end)
  end

  it("whatever init, or the reader of a result, has put under its name", function()
    local result = run(
      [[
      local tidepool, M = require "tidepool", require "mine"
      local pool, Cat = tidepool.new { init = function() M.plain = M.secure end }, M.Cat
      M.Cat, M.Animal = M.Dog, M.Dog
      print(pool:submit(M.plain):get(), pool:submit(function() return M.Cat end):get() == M.Dog and Cat ~= M.Cat)
    ]],
      helpers.host
    )
    assert.equal("plain\ttrue\n", result.out)
  end)

  it("even after its file has changed", function()
    local result = run([[
      local tidepool, M = require "tidepool", require "mine"
      io.open(package.searchpath("mine", package.path), "w"):write "return { secure = print }":close()
    ]] .. SUBMIT:format "M.secure", helpers.host)
    assert.equal("secure\n", result.out)
  end)

  it("under another metatable of package.loaded", function()
    local result = run(
      [[
      local tidepool = require "tidepool"
      setmetatable(package.loaded, {})
      local M = require "mine"
    ]] .. SUBMIT:format "function(shut) return shut == require('mine').SHUT end, M.SHUT",
      helpers.host
    )
    assert.equal("true\n", result.out)
  end)
end)
