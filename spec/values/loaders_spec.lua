local helpers = require "spec.helpers"

local function prints(expected, source)
  assert.same({ status = 0, out = expected, err = "" }, helpers.script(source))
end

local SEARCHER = [[
  local texts, asked = {}, 0
  table.insert(package.searchers, %s, function(name)
    asked = asked + (texts[name] and 1 or 0)
    return texts[name] and load(texts[name], "=" .. name), "in memory"
  end)
  local pool <close> = tidepool.new { max_workers = 1 }
]]

describe("a module from package.preload", function()
  it(
    "is held or required by a task, with the modules that it needs",
    function()
      prints(
        "6\t:preload:\t8\ttrue\n",
        [[
      local factor = 2
      package.preload.base = function(_, where) return { factor = factor, where = where } end
      package.preload.top = load "local base = require 'base' return { scale = function(x) return x * base.factor end }"
      local pool <close> = tidepool.new()
      local required, where = pool:submit(function() return require("top").scale(3), require("base").where end):get()
      local top = require "top"
      print(required, where, pool:submit(top.scale, 4):get(), pool:submit(function() return top end):get() == top)]]
      )
    end
  )

  it(
    "is new for every task, and as the script has it at the submit, in and out of images",
    function()
      prints(
        "right\n",
        [[
      local pool <close> = tidepool.new { max_workers = 1 }
      local function read()
        local m = require "m"
        m.uses = m.uses + 1
        return m.version .. " " .. m.uses
      end
      local text
      for version = 1, 6 do
        text = version
        if version <= 3 then package.preload.m = load("return { uses = 0, version = " .. version .. " }") end
        if version == 4 then package.preload.m = function() return { uses = 0, version = text } end end
        for _ = 1, 100 do assert(pool:submit(read):get() == version .. " 1") end
      end
      package.preload.m = nil
      print(select(2, pool:submit(read):result()).message:find "'m' not found" and "right")]]
      )
    end
  )

  it(
    "reaches subtasks, actors and init, whose module stays as init loaded it #plain",
    function()
      prints(
        "init\n1\t1\t1\n1\n1\n",
        [[
      io.stdout:setvbuf "line"
      package.preload.m = load "return { version = 1 }"
      local function version() return require("m").version end
      local plain <close> = tidepool.new()
      local actor <close> = plain:actor(function() return { version = version } end)
      local pool <close> = tidepool.new { max_workers = 1, init = function() print "init" require "m" end }
      print(plain:submit(function() return tidepool.new():submit(version):get() end):get(),
        actor:call("version"):get(), pool:submit(version):get())
      package.preload.other = load "return 0"
      print(pool:submit(version):get())
      package.preload.m = load "return { version = 2 }"
      print(pool:submit(version):get())]]
      )
    end
  )

  it(
    "gives way to the one that init sets",
    function()
      prints(
        "init\n",
        [[
      package.preload.m = load "return 'script'"
      local pool <close> = tidepool.new { init = function() package.preload.m = load "return 'init'" end }
      print(pool:submit(function() return (require "m") end):get())]]
      )
    end
  )

  it(
    "stays for an init that holds it, and may have set its own _ENV to nil",
    function()
      prints(
        "1\t1\n",
        [[
      package.preload.m = load "_ENV = nil return { version = 1 }"
      local m = require "m"
      local pool <close> = tidepool.new { init = function() version = m.version end }
      local first = pool:submit(load "return version"):get()
      package.preload.m, package.loaded.m = load "return { version = 2 }", nil
      print(first, pool:submit(load "return version"):get())]]
      )
    end
  )

  it(
    "may have a loader that holds a table, or is written in C",
    function()
      prints(
        "5\tnumber\n",
        [[
      local settings = { 5 }
      package.preload.held, package.preload.in_c = function() return settings end, os.clock
      local pool <close> = tidepool.new()
      print(pool:submit(function() return require("held")[1], type((require "in_c")) end):get())]]
      )
    end
  )
end)

describe("a module from a searcher of the script's", function()
  for _, place in ipairs { "1", "2", "#package.searchers + 1" } do
    it(
      "at " .. place .. " travels, and so does its next version",
      function()
        prints("1\tin memory\t2\t0\n", SEARCHER:format(place) .. [[
        texts.inner = "return { version = 1, where = select(2, ...) }"
        texts.outer = "local inner = require 'inner' return { get = function() return inner.version, inner.where end }"
        local first, where = pool:submit(require("outer").get):get()
        texts.inner, package.loaded.inner, package.loaded.outer = "return { version = 2 }", nil, nil
        local get = require("outer").get
        local second, before = pool:submit(get):get(), asked
        for _ = 1, 50 do assert(pool:submit(get):get() == 2) end
        print(first, where, second, asked - before)
        assert(next(pool:stats().reloaded_modules) == nil)]])
      end
    )
  end

  it(
    "keeps its own name in errors, though a file has the same code",
    function()
      prints("m:1: no\tm:1: no\n", SEARCHER:format(2) .. [[
      texts.m = "return { fail = function() error 'no' end }"
      package.path = os.tmpname()
      io.open(package.path, "w"):write(texts.m):close()
      local m = require "m"
      local function failure() return (select(2, pcall(m.fail))) end
      print(failure(), pool:submit(failure):get())
      os.remove(package.path)]])
    end
  )

  it("is taken before a file only if the searcher comes first", function()
    local source = [[
      package.path = os.tmpname()
      io.open(package.path, "w"):write("return { from = 'file' }"):close()
      texts.m = "return { from = 'memory' }"
      local m = require "m"
      print(m.from, pool:submit(function() return m.from end):get())
      os.remove(package.path)]]
    prints("memory\tmemory\n", SEARCHER:format(2) .. source)
    prints("file\tfile\n", SEARCHER:format "#package.searchers + 1" .. source)
  end)

  it(
    "travels when package.loaded has another metatable, or it was loaded before tidepool #plain",
    function()
      prints("7\t8\n", SEARCHER:format(2) .. [[
      setmetatable(package.loaded, {})
      local function sum(...) return pool:submit(function(m) return m.value end, ...):get() end
      texts.a, texts.b = "return { value = 7 }", "return { value = 8 }"
      print(sum((require "a")), sum((require "b")))]])
      local early =
        [[table.insert(package.searchers, function(name) return name == "m" and load "return { 9 }" end)
      local m = require "m" print(require("tidepool").new():submit(function() return m[1] end):get())]]
      assert.equal("9\n", helpers.shell(helpers.stock_lua .. " -e " .. helpers.quote(early)).out)
    end
  )

  it(
    "is the one that the script loaded, though its file changes",
    function()
      prints(
        "1\t1\n",
        [[
      local of_files = package.searchers[2]
      table.insert(package.searchers, 1, function(name) return of_files(name) end)
      package.path = os.tmpname()
      local pool <close> = tidepool.new()
      local function store_and_read(value)
        io.open(package.path, "w"):write("return ", value):close()
        require "m"
        return (pool:submit(require, "m"):get())
      end
      print(store_and_read(1), store_and_read(22))
      os.remove(package.path)]]
      )
    end
  )

  it(
    "is the one that the script got, however its searchers change",
    function()
      prints(
        "file\tgone\tfirst\trewritten\n",
        [[
      local folder = os.tmpname()
      package.path = folder .. "?"
      local function add(place, wanted, text)
        table.insert(package.searchers, place, function(name)
          return name == wanted and load(("return %q"):format(text), "@" .. folder .. name)
        end)
      end
      for _, name in ipairs { "a", "d" } do io.open(folder .. name, "w"):write("return 'file'"):close() end
      require "a" add(2, "a", "late")
      add(2, "b", "gone") require "b" table.remove(package.searchers, 2)
      package.preload.c = load "return 'preload'" add(1, "c", "first") require "c"
      add(1, "d", "rewritten") require "d"
      print(table.unpack(tidepool.new():map(function(name) return (require(name)) end, { "a", "b", "c", "d" })))
      for _, name in ipairs { "", "a", "d" } do os.remove(folder .. name) end]]
      )
    end
  )

  it(
    "gets the searcher's second result, whatever searcher init adds",
    function()
      prints(
        "42\t3\ttrue\n",
        [[
      local data = { number = 42, text = "a\0b", other = true }
      table.insert(package.searchers, function(name) return data[name] and load "return (select(2, ...))", data[name] end)
      for name in pairs(data) do require(name) end
      local pool <close> = tidepool.new { init = function()
        table.insert(package.searchers, function(name) return name == "other" and load "return 'init'" end)
      end }
      print(pool:submit(function() return require "number", #require "text", (require "other") end):get())]]
      )
    end
  )

  it(
    "is found by a task that is the first to require it",
    function()
      prints("1\tin memory\n", SEARCHER:format(2) .. [[
      texts.m = "return 1" print(pool:submit(require, "m"):get())]])
    end
  )
end)
