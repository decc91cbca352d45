local List = require "pl.List"
local class = require "pl.class"
local helpers = require "spec.helpers"
local tidepool = require "tidepool"

local function new_class()
  local Dog = { legs = 4 }
  Dog.__index = Dog
  function Dog.new(name) return setmetatable({ name = name }, Dog) end
  return Dog
end

local pool
local ways = {
  submit = function(fn, item) return pool:submit(fn, item or 1):get() end,
  map = function(fn, item)
    local items = {}
    for index = 1, 80 do -- enough for an image
      items[index] = item or 1
    end
    return pool:map(fn, items)[80]
  end,
}

for name, run in pairs(ways) do
  describe("by " .. name .. ",", function()
    before_each(function() pool = tidepool.single() end)
    after_each(function() pool:close() end)

    it("an object comes back with the script's own class", function()
      local Dog = new_class()
      assert.equal(Dog, getmetatable(run(function() return Dog.new "Rex" end)))
      local sent = Dog.new "Rex"
      local back = run(function(dog) return dog end, sent)
      assert.equal(Dog, getmetatable(back))
      assert.is_false(rawequal(sent, back))
    end)

    it("Penlight's is_a holds, for a class and its base", function()
      local Animal = class()
      local Cat = class(Animal)
      function Cat:_init() self.toys = List { 1 } end
      local cat = run(function() return Cat() end)
      assert.same({ true, true, true }, { cat:is_a(Cat), cat:is_a(Animal), cat.toys:is_a(List) })
    end)

    it("an error keeps its class, and a sentinel or a tag is itself", function()
      local Failure, tag = new_class(), {}
      local NONE = setmetatable({}, { __tostring = function() return "none" end })
      local err = helpers.raised(run, function() error(Failure.new "bad") end)
      assert.equal(Failure, getmetatable(err.value))
      assert.equal(NONE, run(function() return NONE end))
      assert.equal(tag, getmetatable(run(function() return setmetatable({}, tag) end)))
    end)

    it("a class that the task changed comes back as a copy", function()
      local Dog = new_class()
      local dog = run(function()
        Dog.legs = Dog.legs - 1
        return Dog.new "Rex"
      end)
      assert.same({ 3, 4, false }, { dog.legs, Dog.legs, rawequal(getmetatable(dog), Dog) })
    end)

    it("plain data comes back as a copy", function()
      for _, data in ipairs { {}, { 1 } } do
        assert.is_false(rawequal(data, run(function() return data end)))
      end
    end)

    it("an empty table with a metatable is data, unless it was made to be compared", function()
      local function is_itself(metatable)
        local empty = setmetatable({}, metatable)
        return rawequal(empty, run(function(item) return item[1] end, { empty }))
      end
      assert.is_false(is_itself { __jsontype = "array" })
      assert.is_false(is_itself { __index = function() return 0 end })
      assert.is_false(is_itself { __len = rawlen, __tostring = type })
      assert.is_true(is_itself { __name = "none" })
      assert.is_true(is_itself { __newindex = error, __index = error })
      local NONE, array = setmetatable({}, {}), require("dkjson").decode "[]"
      assert.equal(NONE, run(function() return NONE end))
      assert.not_equal(array, run(function() return array end))
    end)

    it("a change to an upvalue of a class comes back", function()
      local count = 0
      local counter = setmetatable({}, {
        __call = function(_, step)
          count = count + step
          return count
        end,
      })
      assert.same({ 5, 0 }, { run(function() return counter(5) and counter end)(0), count })
    end)

    it("what a class reaches comes back as the original with it", function()
      local Status, names = new_class(), { "ok" }
      Status.OK = Status.new "ok"
      function Status.lister()
        return function() return names end
      end
      local back = run(
        function(status) return { names, Status.lister(), status, status == Status.OK } end,
        Status.OK
      )
      assert.is_true(back[1] == names and back[3] == Status.OK and back[4])
      names = {}
      assert.equal(names, back[2]())
      assert.not_equal(names, run(function() return Status and names end))
    end)

    it("a class keeps its identity through a subtask #needs_pool_in_task", function()
      local Dog, other <close> = new_class(), tidepool.single()
      local dog = run(function() return other:submit(Dog.new, "Rex"):get() end)
      assert.equal(Dog, getmetatable(dog))
    end)

    it("an object works even if the script has dropped its class", function()
      local future = pool:submit(new_class().new, "Rex")
      collectgarbage()
      assert.equal(4, future:get().legs)
    end)
  end)
end
