local helpers = require "spec.helpers"
local tidepool = require "tidepool"

local path = package.path

describe("a module", function()
  local pool, folder, loaded
  before_each(function()
    pool, folder, loaded = tidepool.single(), helpers.folder(), {}
    package.path = folder "?.lua;" .. path
  end)
  after_each(function()
    pool:close()
    getmetatable(folder).__close()
    package.path = path
    for _, name in ipairs(loaded) do
      package.loaded[name] = nil
    end
  end)

  local function module(name, source)
    helpers.write(folder(name .. ".lua"), source)
    loaded[#loaded + 1] = name
    return (require(name))
  end

  local function reason_for(name)
    helpers.eventually(function()
      pool:submit(function() return require(name) ~= nil end):get()
      return pool:stats().reloaded_modules[name]
    end)
    return pool:stats().reloaded_modules[name]
  end

  it("that has an effect as it loads has it once, as in the script", function()
    local log = folder "log"
    local noisy = module("noisy", ("io.open(%q, 'a'):write('x'):close() return {}"):format(log))
    for _ = 1, 50 do
      pool:submit(function() return noisy ~= nil end):get()
    end
    pool:map(function() return noisy ~= nil end, helpers.range(50))
    assert.equal("x", helpers.read(log))
  end)

  it("has what it read as it loaded: the clock, a file, a variable of the script's", function()
    helpers.write(folder "data", "one")
    local source = "return { seen = { require('tidepool').now(), io.open(%q):read 'a', arg[0] } }"
    local reader = module("reader", source:format(folder "data"))
    helpers.write(folder "data", "two")
    for _, seen in ipairs(pool:map(function() return reader.seen end, helpers.range(100))) do
      assert.same(reader.seen, seen)
    end
  end)

  it("that draws a number as it loads does so in every task, with the script's changes", function()
    local source =
      "local M, id = {}, math.random(0) function M.id() return M.prefix .. id end return M"
    local ids, seen = module("ids", source), {}
    ids.prefix = "job-"
    for _, id in ipairs(pool:map(function() return ids.id() end, helpers.range(100))) do
      assert.matches("^job%-%-?%d+$", id)
      assert.is_nil(seen[id])
      seen[id] = true
    end
  end)

  it("is loaded in the script's order, even where one requires another", function()
    module("log", "return {}")
    helpers.write(folder "inner.lua", "table.insert(require 'log', 'inner') return {}")
    local first = module("first", "os.time() table.insert(require 'log', 'first') return {}")
    local outer = module("outer", "table.insert(require 'log', 'outer') require 'inner' return {}")
    local inner = module("inner", helpers.read(folder "inner.lua"))
    local function order(item) return inner and outer and item and table.concat(require "log", " ") end
    for _ = 1, 40 do
      assert.equal("first outer inner", pool:submit(order, first):get())
    end
    for _, seen in ipairs(pool:map(order, { first, first, first, first, first })) do
      assert.equal("first outer inner", seen)
    end
  end)

  it("that init loads is new for the tasks after its file changes", function()
    helpers.write(folder "rules.lua", "return 1")
    local own <close> = tidepool.single { init = function() require "rules" end }
    for version = 2, 4 do
      assert.equal(version - 1, own:submit(require, "rules"):get())
      helpers.write(folder "rules.lua", "return " .. version)
    end
  end)

  it("that a task requires runs then, from the file as it is then", function()
    local file = helpers.write(folder "late.lua", "return _G.before")
    local function task(value, text)
      _G.before = value
      if text then io.open(file, "w"):write(text):close() end
      return (require "late")
    end
    for value = 1, 20000 do -- until its file is old enough for its chunk to be kept
      assert.equal(value, pool:submit(task, value):get())
      if value > 100 and os.time() > require("lfs").attributes(file, "change") then break end
    end
    assert.equal(-1, pool:submit(task, 1, "return -_G.before"):get())
  end)

  it("whose file changes is new once the script has loaded it again", function()
    module("edited", "return { 0 }")
    local kept <close> = tidepool.single { reuse_state = true }
    local function version() return require("edited")[1] end
    local function assert_tasks_see(expected)
      for _ = 1, 40 do
        assert.same(
          { expected, expected },
          { pool:submit(version):get(), kept:submit(version):get() }
        )
      end
    end
    for edit = 1, 3 do
      helpers.write(folder "edited.lua", ("return { %d }"):format(edit))
      assert_tasks_see(edit - 1)
      package.loaded.edited = nil
      require "edited"
      assert_tasks_see(edit)
    end
  end)

  it("counts against memory_limit, from an image too", function()
    local large = module("large", "return { ('x'):rep(1 << 21) }")
    local function size() return #large[1] end
    for _ = 1, 50 do
      assert.equal(1 << 21, pool:submit(size):get())
    end
    assert.equal("memory", helpers.failure(pool:with({ memory_limit = 1 << 20 }):submit(size)).kind)
  end)

  it("that is loaded for each task, and raises there, fails each in the same way", function()
    local source = "math.random() assert(not io.open(%q), 'no second time') return {}"
    local fussy = module("fussy", source:format(folder "marker"))
    helpers.write(folder "marker", "")
    for _ = 1, 5 do
      local err = helpers.failure(pool:submit(function() return #fussy end))
      helpers.contains(err.message, "no second time")
    end
  end)

  if helpers.is_reference then return end

  it("that is loaded for each task is listed with the reason, and the others are not", function()
    module("drawing", "return { math.random() }")
    module("timed", "return { os.time(), require 'cjson' }")
    require "lxp"
    for _ = 1, 50 do
      pool:submit(function() return #require "timed" end):get()
    end
    helpers.contains(reason_for "drawing", "random")
    helpers.contains(reason_for "lxp", "a C module that tidepool does not know")
    assert.is_nil(pool:stats().reloaded_modules.cjson)
    assert.is_nil(pool:stats().reloaded_modules.timed)
  end)

  it("is named by --stats, with the time that it took and a cure that works", function()
    helpers.write(folder "ticket.lua", "return { math.random(9) }")
    local function stats(first_line, task)
      local command = ("LUA_PATH=%s %s --stats"):format(helpers.quote(package.path), helpers.host)
      local loop =
        " local pool = tidepool.single() for _ = 1, 200 do pool:submit(function() %s end):get() end"
      return helpers.script(first_line .. loop:format(task), command).err
    end
    local task = "return require 'pl.List' ~= nil, require 'dkjson' ~= nil"
    local before = stats("", task)
    assert.matches("loading +%d+%% of the tasks' time went to loading modules", before)
    assert.matches("reloaded +pl.List: a task requires it as it runs", before)
    local cure = before:match "cure +at the top of the script: (.-)\n"
    assert.equal('require "pl.List" require "dkjson"', cure)
    assert.not_matches("reloaded", stats(cure, task))

    local drawing = stats("", "return #require 'ticket'")
    assert.matches("reloaded +ticket", drawing)
    assert.not_matches("cure", drawing)
  end)
end)

describe("a map's function", function()
  local pool
  before_each(function() pool = tidepool.fixed(2) end)
  after_each(function() pool:close() end)

  it("finds its upvalues untouched at every item, small or large", function()
    for _, size in ipairs { 1, 100000 } do
      local list, calls = helpers.range(size), 0
      local results = pool:map(function(item)
        calls, list[#list + 1] = calls + 1, item
        return calls + #list
      end, helpers.range(100))
      assert.same(("x"):rep(100):gsub("x", size + 2 .. " "), table.concat(results, " ") .. " ")
    end
  end)

  it("rebuilds an object with __transfer for every item", function()
    local counter = tidepool.store()
    local function rebuild() return counter:add "rebuilt" end
    local object = setmetatable({}, { __transfer = function() return rebuild end })
    pool:map(function() return object end, helpers.range(100))
    assert.equal(100, counter:get "rebuilt")
  end)

  it("uses handles, and lets them go when the map is over", function()
    local channel, ballast = tidepool.channel(), helpers.range(10000)
    pool:map(function(item) channel:send(item + #ballast) end, helpers.range(100))
    assert.equal(100, #channel)
  end)

  it("is not mistaken for that of an earlier map, or of one beside it", function()
    local function adding(amount)
      local ballast = helpers.range(5000)
      return function(item) return item + amount + #ballast - 5000 end
    end
    local iterators = {}
    for amount = 1, 20 do
      iterators[amount] = { pool:imap(adding(amount), helpers.range(40)) }
    end
    for item = 1, 40 do
      for amount, iterator in ipairs(iterators) do
        assert.equal(item + amount, (select(3, iterator[1](iterator[2]))))
      end
    end
  end)
end)

describe("reuse_state = 'until_error'", function()
  it("keeps the state until a task fails, and runs init again for the next", function()
    local pool <close> = tidepool.single {
      reuse_state = "until_error",
      init = function() _G.tasks = 0 end,
    }
    local function count(fails)
      _G.tasks = _G.tasks + 1
      return assert(not fails) and _G.tasks
    end
    assert.same({ 1, 2, 3 }, pool:map(count, { false, false, false }))
    assert.equal("error", helpers.failure(pool:submit(count, true)).kind)
    assert.same({ 1, 2 }, pool:map(count, { false, false }))
    assert.equal("until_error", pool:options().reuse_state)
  end)

  it(
    "is the only word that the option takes",
    function() helpers.refuses("reuse_state", tidepool.new, { reuse_state = "until_failure" }) end
  )
end)

describe("a large table", function()
  local function words()
    local large = {}
    for number = 1, 40000 do
      large["word " .. number] = { number }
    end
    return large
  end

  it("is as the script has it in each task, whatever earlier ones wrote or collected", function()
    local pool <close>, large = tidepool.single(), words()
    local sums = pool:map(function(item)
      local sum = 0
      for step = 1, 200 do
        local key = "word " .. (item % 8 * 7919 + step * 31 * (item // 40 + 1)) % 40000 + 1
        sum = sum + large[key][1] - key:match "%d+"
        large[key][1], large[key .. "+" .. item] = -1, item % 50 == 0 or nil
      end
      if item % 70 == 0 or item > 280 then collectgarbage() end
      return sum
    end, tidepool.range(1, 300))
    assert.same({ 0, 0 }, { math.min(table.unpack(sums)), math.max(table.unpack(sums)) })
  end)

  it("is seen to have changed, though a new string may take an old one's address", function()
    local pool <close>, large = tidepool.single(), {}
    for number = 1, 5000 do
      large[number], large["k" .. number] = number, "first " .. number
    end
    for round = 1, 30 do
      if round % 5 == 0 then
        large.k7 = nil
        collectgarbage()
        large.k7, large[9] = "later " .. round % 10, round % 10 == 0 and round or large[9]
      end
      assert.same(
        { large.k7, large[9] },
        { pool:submit(function() return large.k7, large[9] end):get() }
      )
    end
  end)
end)
