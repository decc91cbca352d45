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

  local function mark_of(kept)
    return pool:submit(function() return kept.mark end):get()
  end

  -- An image is made after a full collection, which a small task never reaches.
  local WEAK = "weak = setmetatable({ {} }, { __mode = 'v' })"
  local function await_image(kept, ...)
    local function is_from_an_image() return not kept.weak[1] end
    local others = { ... }
    helpers.eventually(
      function() return helpers.is_reference or pool:submit(is_from_an_image, others):get() end
    )
  end

  local function reason_for(name, ...)
    local modules = { ... }
    helpers.eventually(function()
      pool:submit(function() return #modules end):get()
      return pool:stats().reloaded_modules[name]
    end)
    return pool:stats().reloaded_modules[name]
  end

  it("that has an effect as it loads has it in every task", function()
    local log = folder "log"
    local noisy = module("noisy", ("io.open(%q, 'a'):write('x'):close() return {}"):format(log))
    for _ = 1, 50 do
      pool:submit(function() return noisy ~= nil end):get()
    end
    pool:map(function() return noisy ~= nil end, helpers.range(50))
    assert.equal(101, #helpers.read(log))
  end)

  it("that draws a number or reads the clock as it loads does so in every task", function()
    local source = "local id = %s return { id = function() return id end }"
    local seeded = module("seeded", source:format "math.random(0)")
    local timed = module("timed", source:format "require('tidepool').now()")
    for _, varying in ipairs { seeded, timed } do
      local seen = {}
      for _, id in ipairs(pool:map(function() return varying.id() end, helpers.range(100))) do
        assert.is_nil(seen[id])
        seen[id] = true
      end
    end
  end)

  it("that seeds the generator as it loads does so for every task", function()
    local seeding = module("seeding", "math.randomseed(5) return {}")
    local first = math.random(0)
    for _, drawn in
      ipairs(pool:map(function() return seeding and math.random(0) end, helpers.range(9)))
    do
      assert.equal(first, drawn)
    end
  end)

  it(
    "comes from an image even if a later one cannot",
    function()
      await_image(
        module("kept", "return { " .. WEAK .. " }"),
        module("later", "return { os.time() }")
      )
    end
  )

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

  it("that reads a file or looks for one comes from an image, and sees each change", function()
    local reader = module(
      "reader",
      ([[
      local file <close>, has_option = io.open(%q), pcall(require, "optional")
      os.getenv "HOME" warn "unseen"
      return { mark = (file and file:read "a" or "none") .. tostring(has_option), %s }
    ]]):format(folder "data", WEAK)
    )
    await_image(reader)
    assert.equal("nonefalse", mark_of(reader))
    helpers.write(folder "optional.lua", "")
    assert.equal("nonetrue", mark_of(reader))
    for _, text in ipairs { "one", "two" } do
      await_image(reader)
      local gate <close> = helpers.gate()
      pool:submit(gate.pass)
      pool:submit(function() return reader end)
      pool:submit(function(to) io.open(to, "w"):write(text):close() end, folder "data")
      local queued_early = pool:submit(function() return reader.mark end)
      gate.open()
      assert.equal(text .. "true", queued_early:get())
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

  it("that raises as it loads runs only once for each task", function()
    local source = "io.open(%q, 'a'):write('x'):close() assert(rawget(_G, 'arg')) return {}"
    local fussy = module("fussy", source:format(folder "log"))
    for _ = 1, 5 do
      assert.equal("transfer", helpers.failure(pool:submit(function() return #fussy end)).kind)
    end
    assert.equal(6, #helpers.read(folder "log"))
  end)

  it("whose file changes is new for the next task", function()
    local edited = module("edited", "return { mark = 0, " .. WEAK .. " }")
    for version = 1, 3 do
      await_image(edited)
      helpers.write(folder "edited.lua", ("return { mark = %d, %s }"):format(version, WEAK))
      assert.equal(version, mark_of(edited))
    end
  end)

  it("is absent from a task that does not use it", function()
    await_image(module("kept", "return { " .. WEAK .. " }"))
    assert.is_false(pool:submit(function() return package.loaded.kept ~= nil end):get())
  end)

  it("counts against memory_limit, from an image too", function()
    local large = module("large", "return { ('x'):rep(1 << 21), " .. WEAK .. " }")
    await_image(large)
    local limited = pool:with { memory_limit = 1 << 20 }
    assert.equal("memory", helpers.failure(limited:submit(function() return #large end)).kind)
  end)

  it("that raises in a task fails every task in the same way", function()
    local fussy = module("fussy", "assert(rawget(_G, 'arg'), 'needs the script') return {}")
    for _ = 1, 5 do
      local err = helpers.failure(pool:submit(function() return #fussy end))
      helpers.contains(err.message, "needs the script")
    end
  end)

  if helpers.is_reference then return end

  it("that no image can hold is listed with the reason, and the others are not", function()
    local early = module("early", "return { require 'cjson' }")
    local timed = module("timed", "return { os.time() }")
    local user = module("user", "return { require 'timed' }")
    local holder = module("holder", "return { setmetatable({}, { __gc = type }) }")
    local all = { module("parser", "return { require 'lxp' }"), holder, user, timed, early }
    all[6] = module("late", "return {}")
    helpers.contains(reason_for("timed", all), "calls 'time'")
    helpers.contains(reason_for("user", all), "'time")
    helpers.contains(reason_for("lxp", all), "a C module that tidepool does not know")
    helpers.contains(reason_for("holder", all), "finalizer")
    helpers.contains(reason_for("late", all), "loads it after 'timed'")
    assert.is_nil(pool:stats().reloaded_modules.cjson)
    assert.is_nil(pool:stats().reloaded_modules.early)
    helpers.contains(
      reason_for("open", module("open", "return { coroutine.create(type) }")),
      "coroutine"
    )
  end)

  it("is named by --stats, with the time that it took and an init that cures it", function()
    helpers.write(folder "ticket.lua", "return math.random(9)")
    local source = [[
      local stringx = require "pl.stringx"
      local pool = tidepool.single { init = load(...) }
      for _ = 1, 200 do pool:submit(function() return #stringx.split "a b", require "dkjson" ~= nil end):get() end
    ]]
    local function stats(init)
      local command = ("LUA_PATH=%s %s --stats"):format(helpers.quote(package.path), helpers.host)
      return helpers.script(source, command, helpers.quote(init)).err
    end
    local before = stats "require 'ticket'"
    assert.matches("loading +%d+%% of the tasks' time went to loading modules", before)
    assert.matches("reloaded +pl.List: a task requires it as it runs", before)
    assert.matches("loaded once +ticket: it calls 'random' as it loads, so all the tasks", before)
    local cure = before:match "cure +init = function%(%)(.-) end\n"
    assert.equal(' require "pl.List" require "dkjson"', cure)
    assert.not_matches("reloaded", stats(cure))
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
