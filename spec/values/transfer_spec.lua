local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local contains = helpers.contains

local function identity(...) return ... end

describe("transfer", function()
  local pool
  setup(function() pool = tidepool.new() end)
  teardown(function() pool:close() end)

  local function run(...) return pool:submit(...):get() end
  local function echo(...) return run(identity, ...) end
  local function refusal(...) return helpers.transfer_refusal(pool, ...) end

  it("keeps the subtype and bits of numbers", function()
    for _, number in ipairs { 1, 1.0, (1 << 53) + 1, 1 << 31, math.mininteger, -0.0, 0 / 0, 1 / 0 } do
      local format = math.type(number) == "float" and "n" or "j"
      for _, back in ipairs { echo(number), echo({ number })[1] } do
        assert.equal(math.type(number), math.type(back))
        assert.equal(format:pack(number), format:pack(back))
      end
    end
  end)

  it("keeps counts and holes", function()
    assert.same({ n = 0 }, table.pack(echo()))
    assert.same({ n = 2, nil, 2 }, table.pack(echo(nil, 2)))
    assert.same({ n = 3, 1 }, table.pack(echo(1, nil, nil)))
    assert.same(helpers.range(10000), { echo(table.unpack(helpers.range(10000))) })
    assert.same({ 1, nil, 3, [10] = false }, echo { 1, nil, 3, [10] = false })
  end)

  it("keeps binary strings and light userdata", function()
    for _, size in ipairs { 0, 1, 64, 65, 3 << 20 } do
      assert.equal(("\0\255"):rep(size):sub(1, size), echo(("\0\255"):rep(size):sub(1, size)))
    end
  end)

  it(
    "keeps a light userdata, such as cjson's null",
    function() assert.equal(require("cjson").null, echo(require("cjson").null)) end
  )

  it("takes any depth, of tables and of closures", function()
    local nested, chained = {}, function() return 0 end
    for _ = 1, 100000 do
      nested = { nested }
    end
    for _ = 1, 5000 do
      local inner = chained
      chained = function() return inner() + 1 end
    end
    local depth, back = 0, echo(nested)
    while back[1] do
      depth, back = depth + 1, back[1]
    end
    assert.same({ 100000, 5000 }, { depth, run(chained) })
  end)

  it("keeps cycles, shared parts, keys of any type and metatables", function()
    local part, graph = {}, {}
    graph.self, graph.one, graph[part], graph[true], graph[1.5] = graph, part, part, 1, 2
    local back =
      echo(setmetatable(graph, { __call = function() return "called" end, __metatable = 0 }))
    assert.is_true(back.self == back and back[back.one] == back.one and back ~= graph)
    assert.same({ 1, 2, "called" }, { back[true], back[1.5], back() })
  end)

  it("keeps identity across a function and its arguments", function()
    local upvalue = {}
    assert.is_true(run(function(a, b) return a == upvalue and b == a end, upvalue, upvalue))
  end)

  it("copies at the hand-over, and writes never come back", function()
    local gate <close>, list = helpers.gate(), { 1 }
    local pass = gate.pass
    local future = pool:submit(function()
      pass()
      list[2] = "task"
      return list[1]
    end)
    list[1] = 2
    gate.open()
    assert.same({ 1, { 2 } }, { future:get(), list })
  end)

  it("sends the present values of a closure's upvalues each time", function()
    local value = 1
    local function get() return value end
    local first = run(get)
    value = 2
    assert.same({ 1, 2 }, { first, run(get) })
  end)

  it("keeps functions recursive and upvalues shared", function()
    local is_odd
    local function is_even(n) return n == 0 or is_odd(n - 1) end
    function is_odd(n) return n ~= 0 and is_even(n - 1) end
    assert.is_true(run(is_even, 10))

    local count = 0
    local add, read = echo(function() count = count + 1 end, function() return count end)
    add()
    add()
    assert.same({ 2, 0 }, { read(), count })
  end)

  it("tells apart two functions on one line", function()
    local pair = load "return { function() return 1 end, function() return 2 end }"()
    assert.same({ 1, 2 }, { run(pair[1]), run(pair[2]) })
  end)

  it("lays an inheriting _ENV over the other side's globals, and copies any other", function()
    local inheriting = setmetatable({ own = 1 }, { __index = _G })
    assert.same({ 1, "1" }, { run(load("return own, tostring(own)", "=x", "t", inheriting)) })
    local grandchild = setmetatable({}, { __index = inheriting })
    assert.equal("1", run(load("return tostring(own)", "=x", "t", grandchild)))
    assert.same({ 2 }, { run(load("return own, tostring", "=x", "t", { own = 2 })) })
    local strict = setmetatable({ own = 3 }, { __index = function(_, name) error(name) end })
    assert.equal(3, run(load("return own", "=x", "t", strict)))
    assert.is_true(run(function(globals) return globals == package.loaded._G end, _G))
  end)

  it("sends pools, futures, channels and shared tables as handles #needs_pool_in_task", function()
    local handles = { pool, pool:submit(identity), tidepool.channel(), tidepool.share {} }
    for index, back in ipairs(echo(handles)) do
      assert(back == handles[index] and back ~= handles[index % 4 + 1], index)
    end
  end)

  describe("by __transfer", function()
    local function object(...)
      local results = table.pack(...)
      return setmetatable(
        {},
        { __transfer = function() return table.unpack(results, 1, results.n) end }
      )
    end

    it("rebuilds an object once, from whole arguments", function()
      local deep = { "end" }
      for _ = 1, 100 do
        deep = { deep }
      end
      local one = object(function(list, _, last)
        while type(list) == "table" do
          list = list[1]
        end
        return { list, last }
      end, deep, nil, 3)
      local _, first, second = echo(deep, one, one)
      assert.same({ "end", 3 }, first)
      assert.equal(first, second)
    end)

    it("rebuilds many objects that lie deep among other deferred parts", function()
      local shared, list = object(function() return {} end), {}
      for i = 1, 1000 do
        list[i] = { object(math.abs, -i), shared }
      end
      local deep = list
      for _ = 1, 31 do
        deep = { deep }
      end
      deep = echo(deep)
      while #deep == 1 do
        deep = deep[1]
      end
      for i = 1, 1000 do
        assert(deep[i][1] == i and deep[i][2] == deep[1][2], i)
      end
    end)

    it("rebuilds a userdata", function()
      local file, class = io.tmpfile(), getmetatable(io.stdout)
      finally(function() class.__transfer = nil end)
      function class.__transfer() return io.tmpfile end
      assert.equal("file", run(io.type, file))
    end)

    it("rebuilds an object that its own class holds", function()
      local Log = {}
      Log.__index = Log
      local function open(name) return setmetatable({ name = name }, Log) end
      function Log:__transfer() return open, self.name end
      Log.default = open "default"
      assert.is_true(run(function()
        local class = getmetatable(open "other")
        return getmetatable(class.default) == class
      end))
    end)

    it("never takes a new table for one that was freed meanwhile", function()
      local function scenario()
        local weak = setmetatable({}, { __mode = "v" })
        local churn = setmetatable({}, {
          __transfer = function()
            collectgarbage()
            local fresh = {}
            for i = 1, 200 do
              fresh[i] = { "fresh" }
            end
            return function(list) return list end, fresh
          end,
        })
        collectgarbage "stop"
        for i = 1, 200 do
          weak[i] = { "old" }
        end
        return weak, churn
      end
      local _, fresh = run(scenario)
      for i = 1, 200 do
        assert.same({ "fresh" }, fresh[i])
      end
    end)

    it("names what went wrong", function()
      contains(
        refusal(identity, object(1)),
        "argument 1: an object cannot be sent to a task: its __transfer must"
      )
      contains(
        refusal(identity, setmetatable({}, { __transfer = function() error "no" end })),
        "raised"
      )
      contains(refusal(identity, object(error, "bad")), "could not be rebuilt: bad")
      contains(
        refusal(identity, object(identity, { io.open "/dev/null" })),
        "result 2 of __transfer[1]: a file"
      )
      contains(
        refusal(
          identity,
          setmetatable({}, { __transfer = function(self) return identity, self end })
        ),
        "refers back"
      )
      local endless = {}
      function endless.__transfer() return identity, setmetatable({}, endless) end
      contains(refusal(identity, setmetatable({}, endless)), "nested too deep")
    end)
  end)

  it("gives the path of what cannot travel", function()
    local config = { log = io.open "/dev/null" }
    contains(
      refusal(function() return config end),
      "upvalue 'config'.log: a file cannot be sent to a task; send its path"
    )
    local thread = coroutine.create(print)
    contains(
      refusal(identity, 1, { list = { 0, { ["a b"] = thread } } }),
      'argument 2.list[2]["a b"]: a coroutine'
    )
    contains(refusal(identity, { [thread] = 1 }), "argument 1, a key: a coroutine")
    contains(refusal(identity, setmetatable({}, { x = thread })), "argument 1, its metatable.x")
    contains(
      refusal(identity, { [{}] = setmetatable({}, { __gc = type }) }),
      "[a table]: a table with __gc"
    )
    contains(refusal(identity, require("lxp").new {}), "a userdata (Expat)")
    contains(refusal(("x"):gmatch "."), "the function: a C function")
    assert.equal(
      "result 2.out: a file cannot be returned from a task; send its path and open it there, "
        .. ""
        .. "or give tidepool.move(file) as an argument, a result or a message",
      refusal(function() return 1, { out = io.tmpfile() } end)
    )
    local deep = thread
    for _ = 1, 1000 do
      deep = { next = deep }
    end
    assert.matches("^argument 1[.next]+ %.%.%. [.next]+: a coroutine", refusal(identity, deep))
  end)

  it("brings seeded random graphs back alike", function()
    local graphs = require "graphs"
    for seed = 1, 300 do
      local graph = graphs.make(seed)
      assert(graphs.are_alike(graph, echo(graph)), seed)
    end
    assert.is_false(graphs.are_alike({ 1 }, { 1.0 }))
    local part = {}
    assert.is_false(graphs.are_alike({ part, part }, { {}, {} }))
  end)
end)
