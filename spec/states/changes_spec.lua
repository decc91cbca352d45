-- A worker's state may be ahead of the script, or behind it, when a description arrives.
local helpers = require "spec.helpers"

-- `same` runs a function often enough for a reach to be kept, and compares it with the plain call.
local PRELUDE = [[
package.preload.lazy = load "return { field = 0 }"
local options = { max_workers = 1, reuse_state = %s, isolation = %q }
local pool
local function run(fn)
  pool = pool or tidepool.new(options)
  return pool:submit(fn):get()
end
local function same(fn)
  for _ = 1, 3 do
    local seen, plain = run(fn), fn()
    if seen ~= plain then error(("the task saw %%s, not %%s"):format(seen, plain), 2) end
  end
end
]]

local CASES = {
  ["cjson, a C module that only `require` leads to"] = [[
    require "cjson"
    same(function() return require("cjson").encode(1) end)]],
  ["a local that the script has put in a global"] = [[
    local inner = { 0 }
    local outer = { inner }
    OUTER = { { 0 } }
    local function both() return OUTER == outer and OUTER[1] == inner end
    same(both)
    OUTER = outer
    same(both)
    inner[1] = 1
    same(function() return OUTER[1][1] end)
    same(both)]],
  ["a local that has become a key"] = [[
    local key = {}
    BY_KEY = {}
    local function read() return BY_KEY[key] end
    same(read)
    BY_KEY[key] = 1
    same(read)]],
  ["a shared local that is back at an earlier value"] = [[
    local mode = "a"
    function get_mode() return mode end
    function get_upper() return mode:upper() end
    local function direct() return mode end
    for _, between in ipairs { function() return tostring(direct()) end, function() return get_upper() end } do
      same(function() return get_mode() end)
      mode = "b"
      same(between)
      mode = "a"
    end
    same(function() return get_mode() end)]],
  ["a patch of the standard library that is undone"] = [[
    local function read() return math.patched end
    same(read)
    math.patched = 1
    assert(run(read) == 1)
    math.patched = nil
    same(read)]],
  ["a type's metatable, in a subtask and once it is removed"] = [[
    local function read() return getmetatable(true) and (true).n end
    local function subtask() local inner <close> = tidepool.single() return inner:submit(read):get() end
    for n = 1, 5 do
      debug.setmetatable(true, n < 5 and { __index = { n = n } } or nil)
      same(subtask)
      same(read)
    end]],
  ["a module that a task loaded before the script did"] = [[
    local function read() return require("lazy").field end
    assert(run(read) == 0)
    require("lazy").field = 5
    same(read)]],
  ["a module that init loaded before the script did"] = [[
    options.init = function() require("lazy").from_init = true end
    local function read() return require("lazy").field end
    assert(run(read) == 0)
    require("lazy").field = 5
    same(read)
    assert(run(function() return require("lazy").from_init end))]],
  ["a module that stores itself, and that init loaded before the script did"] = [[
    package.preload.early = load "local own = {} ;(function(name) package.loaded[name] = own end)(...)"
    options.init = function() require("early").from_init = true end
    local function read() return require("early").from_init end
    assert(run(read))
    local early = require "early"
    assert(run(read))
    early.field = 1
    same(function() return require("early").field end)
    same(function() return early == require "early" end)]],
  ["a module that stores itself and draws a number"] = [[
    package.preload.early = load "local own = {} package.loaded[...] = own own.id = math.random(0) return own"
    local early = require "early"
    early.field = 1
    same(function() return early.field end)
    local function id() return early.id end
    assert(run(id) ~= early.id and (options.reuse_state or run(id) ~= run(id)))]],
  ["a module that draws a number, and registers itself in another"] = [[
    package.preload.registry = load "local first return { add = function(it) first = it end, first = function() return first end }"
    package.preload.app = load [=[
      local own, id, registry = { parts = {} }, math.random(0), require "registry"
      function own.id() return id end
      registry.add(own)
      registry[own] = own.parts
      return own]=]
    local app = require "app"
    app.field = 1
    same(function() return require("registry").first() == require "app" end)
    same(function() return app.parts == require("registry")[app] and app == require "app" end)
    same(function() return require("registry").first().field end)
    local function id() return require("registry").first().id() end
    assert(run(id) ~= app.id() and (options.reuse_state or run(id) ~= run(id)))]],
  ["two modules that store themselves and require each other"] = [[
    local source = "local own = {} package.loaded[...] = own own.other = require(%q) return own"
    package.preload.one, package.preload.two = load(source:format "two"), load(source:format "one")
    options.init = function() require("two").from_init = true end
    assert(run(function() return true end))
    require("one").other.field = 1
    same(function() return require("two").other.other.field end)
    assert(run(function() return require("one").other.from_init end))]],
  ["a module that the script unloads and puts back"] = [[
    local name = "lazy"
    local function read() return require(name).field end
    assert(run(function() return true end))
    local lazy = require "lazy"
    lazy.field = 1
    same(read)
    package.loaded.lazy = nil
    assert(run(read) == 0)
    package.loaded.lazy = lazy
    same(read)]],
  ["init's module, when a task from before the script's load runs late"] = [[
    options.init = function() require("lazy").from_init = true end
    assert(run(function() return true end))
    local function read() return require("lazy").from_init and require("lazy").field end
    local gate = tidepool.channel()
    local early = pool:when({ tidepool.single():submit(function() return gate:receive() end) }, read)
    require("lazy").field = 1
    assert(run(read) == 1)
    gate:send(true)
    assert(early:get() and run(read) == 1)]],
  ["a stub in place of a module that has a second name"] = [[
    package.preload.named = load "local own = { field = 0 } package.loaded.second = own return own"
    options.init = function() require "named" package.loaded.alias = require "lazy" end
    local function read() return require("lazy").field .. require("named").field end
    assert(run(read) == "00")
    package.loaded.lazy, package.loaded.named = { field = 1 }, { field = 2 }
    same(read)]],
  ["a C module with a Lua half, that init loaded before the script did"] = [[
    options.init = function() require("socket").BLOCKSIZE = 7 end
    local function read() return require("socket").BLOCKSIZE end
    assert(run(read) == 7)
    local socket = require "socket"
    assert(run(read) == 7)
    socket.BLOCKSIZE = 8
    same(read)]],
  ["a stub in place of a module that init loaded"] = [[
    package.preload.other = package.preload.lazy
    options.init = function() require "lazy" require "other" end
    local function read() return require("lazy").field .. require("other").field end
    assert(run(read) == "00")
    package.loaded.lazy = { field = 1 }
    require("other").field = 2
    same(read)
    package.loaded.other = { field = 3 }
    same(read)]],
  ["a stub that is taken away again"] = [[
    local function read() return require("lazy").field end
    package.loaded.lazy = { field = 1 }
    options.init = read
    same(read)
    package.loaded.lazy = nil
    assert(run(read) == 0)]],
  ["a stub in place of one that init has stored"] = [[
    options.init = function() package.loaded.manual = { field = 0 } end
    local function read() return require("manual").field end
    assert(run(read) == 0)
    package.loaded.manual = { field = 1 }
    same(read)]],
  ["a part that a module stores as it loads, in init and then in the script"] = [[
    package.preload.whole = load "package.loaded.part = {}"
    options.init = function() require "whole" require("part").from_init = true end
    local function read() return require("part").from_init end
    assert(run(read))
    require "whole"
    assert(run(read))]],
  ["cjson, when the script changes it before a wrapper returns it"] = [[
    package.preload.json = load "return require 'cjson'"
    options.init = function() require "json" end
    assert(run(function() return true end))
    require("cjson").encode_number_precision(3)
    require "json"
    same(function() return require("json").encode(math.pi) end)]],
  ["a stub in place of a module that draws a number"] = [[
    package.preload.drawing = load "return { id = math.random(0), field = 0 }"
    local real = require "drawing"
    package.loaded.drawing = { field = 1 }
    same(function() return real.field .. require("drawing").field end)]],
  ["an instance of cjson in a module that each task loads"] = [[
    package.preload.drawing = load "return { id = math.random(0), json = require('cjson').new() }"
    local json = require("drawing").json
    json.encode_number_precision(3)
    same(function() return json.encode(math.pi) end)]],
  ["a type's metatable that init has replaced"] = [[
    local function set(n) debug.setmetatable(true, { __index = { n = n } }) end
    set(1)
    options.init = function() set(2) end
    local function read() return (true).n end
    assert(run(read) == 2)
    set(3)
    same(read)]],
}

local function check(source, is_kept, isolation)
  local run = helpers.script(PRELUDE:format(is_kept, isolation) .. source)
  assert.same({ status = 0, out = "", err = "" }, run)
end

describe("a task gives what the plain call gives, in a new state and in a kept one, for", function()
  for name, source in pairs(CASES) do
    it(name, function()
      for _, isolation in ipairs { "state", "process" } do
        check(source, false, isolation)
        check(source, true, isolation)
      end
    end)
  end
end)

describe("a module that draws a number in a circle of modules", function()
  it("fails each task that reaches it, with the cure", function()
    for _, is_kept in ipairs { false, true } do
      check(
        [[
        package.preload.plugin = load "local app = require 'app' app.has_plugin = true return { app }"
        package.preload.app = load "local own = { math.random(0) } package.loaded.app = own require 'plugin' return own"
        require "app"
        for _ = 1, 3 do
          local ok, err = pcall(run, function() return require("app").has_plugin end)
          assert(not ok and err.kind == "transfer", err)
          assert(err.message:find "module 'app' draws .* in a circle .* in a function of it", err)
        end]],
        is_kept,
        "state"
      )
    end
  end)
end)

describe("a kept state", function()
  it(
    "keeps the output that a task has set, until the script sets another",
    function()
      check(
        [[
      local first, second = io.tmpfile(), io.tmpfile()
      io.output(first)
      run(function() LOG = io.tmpfile() io.output(LOG) return true end)
      SOME_CHANGE = true
      assert(run(function() io.write "a" return LOG:seek "set" and LOG:read "a" end) == "a")
      io.output(second)
      run(function() io.write "b" end)
      assert(first:seek "end" == 0 and second:seek "set" and second:read "a" == "b")]],
        true,
        "state"
      )
    end
  )

  it(
    "keeps what tasks put in a module, and lets go of one that is loaded again",
    function()
      check(
        [[
      local kept = require "lazy"
      package.preload.again = load "return { set = function() end }"
      run(function() kept.count = 1 end)
      for _ = 1, 20 do
        package.loaded.again = nil
        require "again"
        run(function()
          SEEN = SEEN or setmetatable({}, { __mode = "k" })
          SEEN[require "again"] = true
          collectgarbage()
        end)
      end
      assert(run(function() return next(SEEN, (next(SEEN))) == nil end), "old modules are alive")
      assert(run(function() return kept.count end) == 1)]],
        true,
        "state"
      )
    end
  )
end)
