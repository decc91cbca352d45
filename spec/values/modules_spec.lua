local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local contains = helpers.contains

local function identity(...) return ... end

describe("transfer of modules", function()
  local pool
  setup(function() pool = tidepool.new() end)
  teardown(function() pool:close() end)

  local function run(...) return pool:submit(...):get() end
  local function echo(...) return run(identity, ...) end
  local function refusal(...) return helpers.transfer_refusal(pool, ...) end

  local function with_module(text, source)
    local folder <close> = helpers.folder()
    helpers.write(folder "mine.lua", text)
    return helpers.script("package.path = ... " .. source, nil, helpers.quote(folder "?.lua"))
  end

  it("runs cjson, lpeg and Penlight as written", function()
    local json, lpeg, List = require "cjson", require "lpeg", require "pl.List"
    local split, floor, decode = require("pl.stringx").split, math.floor, json.decode
    local text, digits, list = run(
      function(given)
        return json.encode(decode "[1]"),
          lpeg.C(lpeg.R "09" ^ 1):match "42x",
          given:append(floor(2.5)) .. split "a b"
      end,
      List { 1 }
    )
    assert.same({ "[1]", "42" }, { text, digits })
    assert.equal(List { 1, 2, "a", "b" }, list)
    assert.equal(List, getmetatable(list))
  end)

  it("gives back functions, classes, sentinels and standard streams as the originals", function()
    local shapes, dkjson = require "shapes", require "dkjson"
    local named =
      { shapes, shapes.unit, shapes.Square, shapes.Square.area, shapes.NONE, dkjson.null }
    table.move({ io.stdout, io.stderr, print, string.rep, tidepool.sleep }, 1, 5, #named + 1, named)
    for index, back in ipairs(echo(named)) do
      assert(rawequal(named[index], back), index)
    end
    assert.is_true(
      run(function(square) return getmetatable(square) == shapes.Square end, shapes.square(2))
    )
  end)

  it("brings the script's changes, and gives a module's plain tables back as copies", function()
    local shapes = require "shapes"
    shapes.settings.unit = "inch"
    finally(function() shapes.settings.unit = "cm" end)
    assert.equal("inch", run(shapes.unit))
    assert.same({ unit = "inch" }, echo(shapes.settings))
  end)

  it("copies the script's own global functions", function()
    _G.twice = function(x) return 2 * x end
    finally(function() _G.twice = nil end)
    assert.equal(4, run(_G.twice, 2))
  end)

  it("sends a module that no file holds", function()
    package.loaded.made_up = { 7 }
    finally(function() package.loaded.made_up = nil end)
    assert.equal(package.loaded.made_up, echo(package.loaded.made_up))
    assert.equal(7, run(function() return require("made_up")[1] end))
  end)

  it(
    "fails with `transfer` on a module that only the task has",
    function() contains(refusal(load "local m = {} package.loaded.theirs = m return m"), "'theirs'") end
  )

  it("uses the submitter's current paths, and notices a changed file", function()
    local folder <close>, path = helpers.folder(), package.path
    local function version() return (require "versioned") end
    assert.equal("error", helpers.failure(pool:submit(version)).kind)
    package.path = folder "?.lua;" .. path
    finally(function() package.path = path end)
    helpers.write(folder "versioned.lua", "return 1")
    assert.equal(1, run(version))
    tidepool.sleep(2.1) -- only a file of this age is cached
    assert.same({ 1, 1 }, { run(version), run(version) })
    helpers.write(folder "versioned.lua", "return 2")
    assert.equal(2, run(version))
  end)

  it("lets the reader load a module from the task's path", function()
    local folder <close> = helpers.folder()
    helpers.write(folder "faraway.lua", "return { far = true }")
    local path, before = folder "?.lua", package.path
    local module = run(function()
      package.path = path
      return (require "faraway")
    end)
    assert.same({ { far = true }, before }, { module, package.path })
  end)

  it("loads once a C module that only tasks use #needs_one_process", function()
    local run_result = helpers.script [[
        local pool <close> = tidepool.new { keep_alive = 0 }
        for task = 1, 1000 do
          assert(pool:submit(function() return (select(2, require("probe").counts())) end):get() == task)
          if task % 100 == 0 then
            repeat tidepool.sleep(0.001) until pool:stats().workers == 0
          end
        end
        print(pool:stats().retired >= 10)
      ]]
    assert.same({ "true\n", "" }, { run_result.out, run_result.err })
  end)

  it(
    "finds a function that the script gave a second name",
    function()
      assert.same(
        { status = 0, out = "a\tb\n", err = "" },
        helpers.script [[
      local stringx, pool = require "pl.stringx", tidepool.new()
      stringx.import()
      local strip, write = stringx.strip, io.write
      _G.print = io.write
      pool:submit(function() write(strip " a ", "\t", "b\n") end):get()
    ]]
      )
    end
  )

  it("tells a module's closure from another of the same code", function()
    local result = with_module(
      [[
      local function counter() local count = 0 return function() count = count + 1 return count end end
      return { counter = counter, next_id = counter() }
    ]],
      [[
      local mine, pool = require "mine", tidepool.new()
      mine.next_id()
      print(pool:submit(mine.counter()):get(), pool:submit(mine.next_id):get())
    ]]
    )
    assert.same({ status = 0, out = "1\t2\n", err = "" }, result)
  end)

  it("keeps what a module adds to package.path as it loads", function()
    local result = with_module(
      "package.path = 'vendor/?.lua' return {}",
      [[
      local mine = tidepool.new():submit(function() return (require "mine") end)
      mine:get()
      print(package.path)
    ]]
    )
    assert.same({ status = 0, out = "vendor/?.lua\n", err = "" }, result)
  end)
end)
