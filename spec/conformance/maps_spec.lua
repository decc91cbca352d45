local executors = require "spec.conformance.executors"
local helpers = require "spec.helpers"
local jobs = require "jobs"
local tidepool = require "tidepool"

executors.describe("a map", function(it)
  it("gives the results in order, for a list or an iterator, through any window", function(pool)
    for _, window in ipairs { 1, 3, 1000 } do
      local view = pool:with { window = window }
      assert.same(helpers.range(40), view:map(jobs.echo, helpers.range(40)))
      assert.same({ "a", "b", "c" }, view:map(jobs.echo, ("a b c"):gmatch "%a"))
    end
    assert.same({}, pool:map(jobs.echo, {}))
  end)

  it("raises the first failure, with its index", function(pool)
    local err = helpers.raised(pool.map, pool, jobs.half, { 2, 4, 5, 6 })
    assert.same({ "error", "odd", 3 }, { err.kind, err.message, err.index })
  end)

  it("goes on after a failure, as imap, and reports progress", function(pool)
    local seen, reports = {}, {}
    local view = pool:with { progress = function(...) reports[#reports + 1] = { ... } end }
    for index, ok, value in view:imap(jobs.half, { 2, 3, 4 }) do
      seen[#seen + 1] = { index, ok, ok and value or value.message }
    end
    assert.same({ { 1, true, 1 }, { 2, false, "odd" }, { 3, true, 2 } }, seen)
    assert.same({ { 1, 3 }, { 2, 3 }, { 3, 3 } }, reports)
  end)

  it("delivers what is in flight before its iterator's error", function(pool)
    local count, seen = 0, {}
    local function items()
      count = count + 1
      return count <= 3 and count or error("dry", 0)
    end
    assert.has_error(function()
      for _, _, value in pool:imap(jobs.echo, items) do
        seen[#seen + 1] = value
      end
    end, "dry")
    assert.same({ 1, 2, 3 }, seen)
  end)

  it("delivers a result at once, while its channel has nothing more", function(pool)
    local channel, seen = tidepool.channel(), {}
    channel:send(1)
    for _, _, value in pool:imap(jobs.echo, channel:each()) do
      seen[#seen + 1] = value
      if value < 3 then
        channel:send(value + 1)
      else
        channel:close()
      end
    end
    assert.same({ 1, 2, 3 }, seen)
  end)

  it("takes a script's `arg`, but no other list with a key below 1", function(pool)
    assert.same({ "a" }, pool:map(jobs.echo, { [-1] = "lua", [0] = "job.lua", "a" }))
    helpers.refuses("this table has the key '0'", pool.map, pool, jobs.echo, { [0] = 0, 1 })
  end)

  it("may be closed by its own key function, iterator, progress or item", function(pool)
    local closer
    pool:submit(function() end)
    local function close(item)
      local _ <close> = closer
      return item or 1
    end
    local closing_item = setmetatable({}, { __transfer = function() return jobs.echo, close() end })
    for _, case in ipairs {
      { { key = close }, { 1, 2, 3 } },
      { { progress = close }, { 1, 2, 3 } },
      { {}, close },
      { {}, { closing_item, closing_item } },
    } do
      local step, _
      step, _, _, closer = pool:with(case[1]):imap(jobs.echo, case[2])
      local ok, err = pcall(step)
      assert(ok or err:find "closed during one of its own steps", err)
      assert.is_nil(step() and step()) -- an inline item is not packed, so that map is still open
    end
  end, { needs = "a function that is in no module" })
end)
