-- A task sees what the script sees.
local helpers = require "spec.helpers"

local POOL = "local pool <close> = tidepool.new() "

local function prints(expected, source, interpreter)
  assert.same({ status = 0, out = expected, err = "" }, helpers.script(POOL .. source, interpreter))
end

-- Each defines `call`, whose results in a task must be those in the script.
local PROGRAMS = {
  ["a global, and arg"] = "DRY_RUN = true local function call() return DRY_RUN, arg[0] end",
  ["a global that a module defines"] = [[
    package.preload.shapes = load "Square = { area = function(side) return side * side end }"
    require "shapes"
    local function call() return Square.area(3) end]],
  ["a module's nested, added and removed fields"] = [[
    package.preload.conf = load "return { options = {}, db = { main = { host = 'live' } }, mode = 1 }"
    local conf = require "conf"
    conf.options.dry_run, conf.db.main.host, conf.mode = true, "staging", nil
    local function call() return conf.options.dry_run, require("conf").db.main.host, conf.mode end]],
  ["what a setter has stored"] = [[
    package.preload.api = load "local host return { use = function(h) host = h end, host = function() return host end }"
    require("api").use "staging"
    local call = require("api").host]],
  ["a setting of socket.http"] = [[
    local http = require "socket.http"
    http.TIMEOUT, http.USERAGENT = 5, "mine"
    local function call() return http.TIMEOUT, http.USERAGENT, require("socket.url").escape "a b" end]],
  ["Penlight's lazy globals"] = [[
    require "pl" stringx.import()
    local function call() return (" a "):strip(), tostring(List { 1, 2 }:map "2 * _"), path.basename "a/b" end]],
  ["a changed standard library"] = [[
    local floor = math.floor
    function math.floor(x) return floor(x + 1e-9) end
    function os.remove() return "dry run" end
    function string.shout(s) return s:upper() .. "!" end
    string.rep, getmetatable("").__add = nil, function(a, b) return a .. b end
    local function call() return math.floor(0.29 * 100), os.remove "x", ("a"):shout(), string.rep, "1" + "2" end]],
  ["strict globals"] = [[
    setmetatable(_G, { __index = function(_, name) error("undefined " .. name, 0) end })
    local function call() return pcall(function() return MISSPELT end) end]],
  ["a computed global"] = [[
    LIMIT_A, HANDLERS = 3, { a = 4 }
    local function call() local a = "a" return _G["LIMIT_" .. a:upper()], _G[("handlers"):upper()][a] end]],
  ["cjson's settings"] = [[
    local cjson = require "cjson"
    local own = cjson.new()
    cjson.encode_number_precision(3) cjson.decode_invalid_numbers(false) own.encode_number_precision(5)
    local function call() return cjson.encode { math.pi }, own.encode(math.pi), (pcall(cjson.decode, "[NaN]")) end]],
  ["a grammar that is built once"] = [[
    local lpeg, scale = require "lpeg", 2
    local number = lpeg.R "09" ^ 1 / function(text) return scale * text end
    local list = lpeg.Ct(lpeg.P { number * ("," * lpeg.V(1)) ^ -1 })
    list:match "1"
    local function call() return table.unpack(list:match "12,3") end]],
  ["globals beside one that cannot travel"] = [[
    LOG, STEP, NAME = io.open '/dev/null', coroutine.create(print), "x"
    local function call() return NAME, LOG ~= nil, type(STEP) end]],
}

describe("a task gives what the call gives in the script, with", function()
  for name, program in pairs(PROGRAMS) do
    it(name, function()
      for _, interpreter in ipairs { helpers.host, helpers.stock_lua } do
        prints("checked\n", program .. [[

          local function text(...)
            local values = table.pack(...)
            for index = 1, values.n do values[index] = tostring(values[index]) end
            return table.concat(values, " ")
          end
          local expected = text(call())
          local function task() return text(call()) end
          local function check(seen) assert(seen == expected, seen .. ", not " .. expected) end
          for _ = 1, 40 do check(pool:submit(task):get()) end
          for _, seen in ipairs(pool:map(task, tidepool.range(1, 40))) do check(seen) end
          check(pool:reduce("", task, function(_, seen) return seen end, { 1, 2 }))
          check(pool:after(0, task):get())
          check(pool:submit(function() return tidepool.new():submit(task):get() end):get())
          check(pool:actor(function() return { task = task } end):call("task"):get())
          check(tidepool.new({ init = function() SEEN = task() end }):submit(load "return SEEN"):get())
          check(tidepool.new({ reuse_state = true }):submit(task):get())
          print "checked"]], interpreter)
      end
    end)
  end
end)

describe("the script's state", function()
  it("reaches a kept state, whose tasks get at one table in different ways", function()
    local source = [[
      local kept = tidepool.new { reuse_state = true, max_workers = 1 }
      local t, u, count, wrong = { 0 }, { 0 }, 0, 0
      T = t
      function get() return u[1] end
      local tasks = {
        function() return T[1] end, function() return t[1] end, function() return T == t and t[1] end,
        function() return get() end, function() return u[1] + count end,
        function() count = count + 1 return t[1] + count - 1 end,
      }
      math.randomseed(1)
      for n = 1, 1000 do
        if math.random(3) == 1 then t[1], u[1] = n, n end
        local task = tasks[math.random(#tasks)]
        local seen = n % 4 == 0 and kept:map(task, { 1 })[1] or kept:submit(task):get()
        wrong = wrong + (seen == t[1] and 0 or 1)
      end
      print(wrong)]]
    prints("0\n", source)
  end)

  it("reaches subtasks when cjson's settings change between hand-overs", function()
    local source = [[
      local function pi() return require("cjson").encode(math.pi) end
      local function nested() local inner <close> = tidepool.single() return inner:submit(pi):get() end
      for precision = 3, 5 do
        require("cjson").encode_number_precision(precision)
        for _ = 1, 40 do assert(pool:submit(nested):get() == pi()) end
        print(pi())
        collectgarbage()
      end]]
    prints("3.14\n3.142\n3.1416\n", source)
  end)

  it(
    "is taken at each hand-over, however many came before",
    function()
      prints(
        "0\t1\t2\n",
        [[
      local http, stale = require "socket.http", 0
      local function read() return http.TIMEOUT end
      for i = 1, 3000 do
        if i > 2000 and i % 7 == 0 then http.TIMEOUT = i end
        if pool:submit(read):get() ~= http.TIMEOUT then stale = stale + 1 end
      end
      http.TIMEOUT = 1
      local early = pool:after(0.01, read)
      http.TIMEOUT = 2
      print(stale, early:get(), pool:submit(read):get())]]
      )
    end
  )

  it(
    "includes a replaced print",
    function()
      prints(
        "[redacted]\n",
        [[
      local plain = print
      function print(text) plain((text:gsub("token=%w+", "[redacted]"))) end
      pool:submit(function() print "token=abc" end):get()]]
      )
    end
  )

  it(
    "is applied in order with init",
    function()
      prints(
        "init\tscript\tinit\nlater\tscript\tinit\n",
        [[
      A, B, C = "script", "script", "script"
      local own <close> = tidepool.new { init = function() A, C = "init", "init" end }
      local function read() return A, B, C end
      print(own:submit(read):get())
      A = "later"
      print(own:submit(read):get())]]
      )
    end
  )

  it(
    "leaves to init a module that it loads anew",
    function()
      prints(
        "script\tworker\n",
        [[
      package.preload.db = load "return { owner = OWNER }"
      OWNER = "script"
      local db = require "db"
      local own <close> = tidepool.new { init = function() OWNER, package.loaded.db = "worker", nil require "db" end }
      print(db.owner, own:submit(function() return db.owner end):get())]]
      )
    end
  )

  it(
    "lets such a module open its own file, whenever the script has opened one",
    function()
      prints(
        "MIT\tMIT\n",
        [[
      package.preload.lazy = load [=[local M, file = {}, nil
        function M.read() file, M.file = file or io.open "LICENSE", M.file or io.open "LICENSE" return file:read(3), M.file:read(3) end
        return M]=]
      local lazy = require "lazy"
      local own <close> = tidepool.new { init = function() package.loaded.lazy = nil require "lazy" end }
      lazy.read()
      print(own:submit(function() return lazy.read() end):get())]]
      )
    end
  )

  it(
    "reaches a kept state, which keeps its own changes, but not an actor after make",
    function()
      prints(
        "1\t1\t1\n2\t2\t1\n",
        [[
      local function read() CALLS = (CALLS or 0) + 1 return CALLS, LEVEL end
      LEVEL = 1
      local kept <close> = tidepool.single { reuse_state = true }
      local actor <close> = pool:actor(function() return { read = read } end)
      for level = 1, 2 do
        LEVEL = level
        local calls, seen = kept:submit(read):get()
        print(calls, seen, (select(2, actor:call("read"):get())))
      end]]
      )
    end
  )

  it(
    "stays out of a sandbox",
    function()
      prints(
        "nil\tnil\n",
        [[
      SECRET, string.secret = 1, 2
      local sandbox <close> = tidepool.new { sandbox = true, isolation = os.getenv "ISOLATION" or "state" }
      print(sandbox:submit(function() return SECRET, string.secret end):get())]]
      )
    end
  )
end)

describe("a value that cannot travel", function()
  for use, source in pairs {
    ["in a global"] = "LOG = io.open '/dev/null' local function task() return pcall(function() LOG:read() end) end",
    ["in a module"] = [[package.preload.m = load "local LOG = io.open '/dev/null' return function() LOG:read() end"
      local task = require "m"]],
  } do
    it(use .. " fails the task that uses it, and names itself and init", function()
      local run = helpers.script(POOL .. source .. " print(select(2, pool:submit(task):result()))")
      assert.matches("^transfer: .*'LOG'.*a file cannot be sent.*`init`", run.out)
    end)
  end

  it(
    "is cured by init",
    function()
      prints(
        "file\n",
        [[
      LOG = io.open '/dev/null'
      print(tidepool.new({ init = function() LOG = io.tmpfile() end }):submit(function() return io.type(LOG) end):get())]]
      )
    end
  )

  it("does not read as nil where the task could not be seen to need it", function()
    local run = helpers.script(POOL .. [[
      ROWS = {} for i = 1, 10000 do ROWS[i] = i end
      print(select(2, pool:submit(function(name) return #_G[name] end, "ROWS"):result()))]])
    helpers.contains(run.out, [[write `local _ = _G["ROWS"]` in the task's function]])
  end)
end)

describe("what is one object in the script is one in the task:", function()
  it(
    "an item's constant and the function's",
    function()
      prints(
        "true\ttrue\tfalse\t1\n",
        [[
      local RED, BLUE = { name = "red" }, { name = "blue" }
      local function is_red(car) return car.colour == RED end
      local cars = { { colour = RED }, { colour = BLUE } }
      local reds = pool:reduce(0, function(n, car) return n + (is_red(car) and 1 or 0) end, function(a, b) return a + b end, cars)
      local mapped = pool:map(is_red, cars)
      print(pool:submit(is_red, cars[1]):get(), mapped[1], mapped[2], reds)]]
      )
    end
  )

  it(
    "a module's constant, which comes back as the original, unlike other data",
    function()
      prints(
        "true\ttrue\tfalse\n",
        [[
      package.preload.status = load "return { NONE = {} }"
      local status, own = require "status", { 1 }
      local is_none, none, back = pool:submit(function(x) return x == status.NONE, x, own end, status.NONE):get()
      print(is_none, none == status.NONE, back == own)]]
      )
    end
  )

  it(
    "an actor's class and its argument's",
    function()
      prints(
        "true\n",
        [[
      local Dog = {} Dog.__index = Dog
      local kennel <close> = pool:actor(function() return { is_dog = function(_, x) return getmetatable(x) == Dog end } end)
      print(kennel:call("is_dog", setmetatable({}, Dog)):get())]]
      )
    end
  )
end)

describe("random numbers", function()
  local DISTINCT = [[
    local function distinct(list)
      local seen, count = {}, 0
      for _, id in ipairs(list) do count, seen[id] = count + (seen[id] and 0 or 1), true end
      return count
    end ]]

  it(
    "repeat after math.randomseed, whatever the workers, batch or isolation",
    function()
      prints("1\t200\ttrue\n", DISTINCT .. [[
      local function run(seed, options)
        local own <close> = tidepool.new(options)
        math.randomseed(seed)
        local drawn = own:with({ batch = options.max_workers }):map(function() return math.random(0) end, tidepool.range(1, 199))
        table.insert(drawn, (own:submit(math.random, 0):get()))
        return table.concat(drawn, " "), drawn
      end
      local runs = {}
      for _, options in ipairs { {}, { max_workers = 1 }, { max_workers = 3 }, { isolation = "process" }, { reuse_state = true } } do
        table.insert(runs, (run(42, options)))
      end
      print(distinct(runs), distinct(select(2, run(42, {}))), run(43, {}) ~= runs[1])]])
    end
  )

  it(
    "differ between the attempts of a task",
    function()
      prints("3\n", DISTINCT .. [[
      local drawn = tidepool.channel()
      pool:with({ retries = 2, retry_delay = 0 }):submit(function() error(drawn:send(math.random(0))) end):result()
      print(distinct { drawn:receive(), drawn:receive(), (drawn:receive()) })]])
    end
  )

  for how, first_line in pairs { required = 'require "ids"', ["left to the tasks"] = "" } do
    for what, module in pairs {
      ["seeds from the clock"] = "math.randomseed(os.time()) return function() return math.random(0) end",
      ["has a fixed seed"] = "math.randomseed(7) return function() return math.random(0) end",
      ["draws a prefix"] = "local prefix = math.random(0) return function() return prefix end",
    } do
      it(("differ between tasks if a module %s, %s"):format(what, how), function()
        local source = [[ package.preload.ids = load %q %s
          for _, options in ipairs { {}, { init = function() require "ids" end } } do
            print(distinct(tidepool.new(options):map(function() return require "ids" () end, tidepool.range(1, 300))))
          end]]
        prints("300\n300\n", DISTINCT .. source:format(module, first_line))
      end)
    end
  end

  it(
    "in a sandbox tell nothing of the script's",
    function()
      prints(
        "true\n",
        [[
      local sandbox <close> = tidepool.new { sandbox = true, isolation = os.getenv "ISOLATION" or "state" }
      local function draw() math.randomseed(1) return sandbox:submit(load "return math.random(0)"):get() end
      print(draw() ~= draw())]]
      )
    end
  )
end)

describe("a write that can only be lost", function()
  local function outcome(source) return helpers.script(POOL .. source) end

  for name, body in pairs { total = "total = total + x", found = "table.insert(found, x)" } do
    it("fails the task, and names the local '" .. name .. "' and the cures", function()
      for _, call in ipairs { "pool:map(task, { 1, 2 })", "pool:submit(task, 1):get()" } do
        local run = outcome(
          ("local total, found = 0, {} local function task(x) %s end %s"):format(body, call)
        )
        assert.equal(1, run.status)
        assert.matches(
          "the local '" .. name .. "'.*return it, use reduce, a store or an array, or return true",
          run.err
        )
        assert.equal(name == "total" and 1 or 0, helpers.count(run.err, "tidepool.current().index"))
      end
      prints(
        "0\t0\n",
        ("local total, found = 0, {} pool:map(function(x) %s return true end, { 1 }) print(total, #found)"):format(
          body
        )
      )
    end)
  end

  it("fails init too", function()
    local run =
      outcome "local setting tidepool.new({ init = function() setting = 2 end }):submit(print):get()"
    assert.matches("init assigned to its copy of the local 'setting'.*make it a global", run.err)
  end)

  for what, source in pairs {
    ["the global 'TOTAL'"] = "TOTAL = 0 pool:map(function(x) TOTAL = TOTAL + x end, tidepool.range(1, 50))",
    ["the local 'rows'"] = "local rows = {} local function add(x) rows[#rows + 1] = x end "
      .. "pool:map(function(x) add(x) end, { 1, 2 })",
    ["the local 'n'"] = "local n = 0 local function count() n = n + 1 end local function emit() count() end "
      .. "pool:map(function() emit() end, { 1, 2 })",
    ["the global 'ERRORS'"] = "ERRORS = 0 function complain() ERRORS = ERRORS + 1 end "
      .. "pool:map(function() complain() end, { 1, 2 })",
    item = "pool:map(function(item) item.done = true end, { {}, {}, {} })",
    argument = "for _ = 1, 3 do pool:submit(function(list) list[1] = 1 end, {}):get() end",
  } do
    it("is one warning for " .. what, function()
      local run = outcome(source)
      assert.same({ 0, 1 }, { run.status, helpers.count(run.err, "the change is lost") })
      helpers.contains(run.err, what)
    end)
  end

  it(
    "is not a helper's memo table, a module's state, a step of reduce or a kept global",
    function()
      prints(
        "3\n",
        [[
      local memo = {}
      local function square(x) memo[x] = memo[x] or x * x return memo[x] end
      package.preload.counter = load "local n = 0 return { bump = function() n = n + 1 end }"
      local counter = require "counter"
      pool:map(function(x) square(x) counter.bump() end, { 1, 2 })
      tidepool.new({ reuse_state = true, init = function() N = 0 end }):map(function() N = N + 1 end, { 1, 2 })
      print(#pool:reduce({}, function(list, x) list[#list + 1] = x return list end,
        function(a, b) return table.move(b, 1, #b, #a + 1, a) end, { 1, 2, 3 }))]]
      )
    end
  )
end)

-- The sanitized builds would find a use after its end, or a leak.
describe("what a task was sent lasts", function()
  it(
    "for a finalizer of init's, as a kept state closes",
    function()
      prints(
        "bye\n",
        [[
      local kept <close> = tidepool.new { reuse_state = true, init = function()
        LINK = setmetatable({}, { __gc = function() print(require("dkjson") and "bye") end })
      end }
      LIST = {}
      kept:submit(function() return #LIST end):get()]]
      )
    end
  )

  it(
    "for a finalizer that is older than a message's class",
    function()
      prints(
        "true\n",
        [[
      local there, back, Point = tidepool.channel(), tidepool.channel(), {}
      Point.__index = Point
      there:send(setmetatable({}, Point))
      pool:submit(function()
        LOG = setmetatable({}, { __gc = function(log) back:send(log.last) end })
        LOG.last = there:receive()
        return true
      end)
      print(getmetatable(back:receive()) == Point)]]
      )
    end
  )

  it(
    "for an object that a finalizer revives",
    function()
      prints(
        "7\n",
        [[
      local saved
      setmetatable({ pool:submit(function()
        local Class = { size = 7 }
        Class.__index = Class
        return setmetatable({}, Class)
      end):get() }, { __gc = function(box) saved = box[1] end })
      for _ = 1, 3 do collectgarbage() end
      print(pool:submit(function(object) return object.size end, saved):get())]]
      )
    end
  )

  it(
    "no longer than the store that a task puts an object in",
    function()
      prints(
        "true\nclosed\n",
        [[
      local Point = {}
      Point.__index = Point
      local count = require("lfs").attributes
      local function is_open(descriptor) return count("/dev/fd/" .. descriptor) and "open" or "closed" end
      local descriptor
      do
        local store, probe = tidepool.store(), tidepool.channel()
        descriptor = probe:pollfd()
        store:set("probe", probe)
        STORE = store
        pool:submit(function() STORE:set("point", setmetatable({}, Point)) end):get()
        print(getmetatable(store:get "point") == Point)
        STORE = nil
      end
      pool:close()
      for _ = 1, 8 do collectgarbage() end
      print(is_open(descriptor))]]
      )
    end
  )
end)

describe("--stats", function()
  it("names a memo table that each item fills again, and batch", function()
    local source = POOL
      .. [[
      local memo = { [0] = 1 }
      local function ways(n)
        if n < 0 then return 0 end
        memo[n] = memo[n] or (ways(n - 1) + ways(n - 2)) % 1000003
        return memo[n]
      end
      pool:map(ways, tidepool.range(1, 1000))]]
    assert.matches(
      "memo table +memo: .*batch = true",
      helpers.script(source, helpers.host .. " --stats").err
    )
  end)
end)
