local executors = require "spec.conformance.executors"
local helpers = require "spec.helpers"
local jobs = require "jobs"
local tidepool = require "tidepool"

local function join(list, more) table.move(more, 1, #more, #list + 1, list) end

executors.describe("reduce", function(it)
  it("joins the totals in the order of the items, whatever they come from", function(pool)
    local folder <close> = helpers.folder()
    local words = {}
    for i = 1, 300 do
      words[i] = ("w"):rep(i % 7) .. i
    end
    local path = helpers.write(folder "wörds 1.txt", table.concat(words, "\r\n"))
    for _, batch in ipairs { false, true, 7 } do
      local view = pool:with { batch = batch }
      assert.same(words, view:reduce({}, jobs.append, join, words))
      assert.same(words, view:reduce({}, jobs.append, join, tidepool.share(words)))
      assert.same(words, view:reduce({}, jobs.append, join, helpers.read(path):gmatch "%S+"))
      assert.same(words, view:reduce({}, jobs.append, join, tidepool.lines(path)))
      local pipe <close> = io.popen("cat " .. helpers.quote(path))
      assert.same(words, view:reduce({}, jobs.append, join, tidepool.lines(pipe)))
      assert.same({ 9, 6, 3 }, view:reduce({}, jobs.append, join, tidepool.range(9, 1, -3)))
    end
  end)

  it("gives a copy of `initial` for no items, and never changes it", function(pool)
    local initial = { "first" }
    local result = pool:reduce(initial, jobs.append, error, {})
    assert.is_true(result ~= initial and result[1] == "first")
    assert.same({ "first", 1 }, pool:reduce(initial, jobs.append, error, { 1 }))
    assert.same({ "first" }, initial)
  end)

  it("sums floats the same in every run", function(pool)
    local items = {}
    for i = 1, 2000 do
      items[i] = 1 / i * 1e10 ^ (i % 3)
    end
    local sum = pool:reduce(0, jobs.add, jobs.add, items)
    for _ = 1, 3 do
      assert.equal(sum, pool:reduce(0, jobs.add, jobs.add, items))
    end
    assert.near(1, pool:with({ batch = 2000 }):reduce(0, jobs.add, error, items) / sum, 1e-12)
  end)

  it("raises a failure with its item's index, and for a file its line", function(pool)
    local folder <close> = helpers.folder()
    local items = helpers.range(500)
    items[333] = "odd"
    local path = helpers.write(folder "numbers", "header\n" .. table.concat(items, "\n"))
    local err = helpers.raised(pool.reduce, pool, 0, jobs.add_number, jobs.add, items)
    assert.same({ "error", "not a number", 333 }, { err.kind, err.message, err.index })
    for _, view in ipairs { pool, pool:with { batch = 50 } } do
      local lines = tidepool.lines(path, { skip = 1 })
      err = helpers.raised(view.reduce, view, 0, jobs.add_number, jobs.add, lines)
      assert.same(
        { ("not a number (line 334 of %s)"):format(path), 333 },
        { err.message, err.index }
      )
    end
    err = helpers.raised(pool.reduce, pool, 0, jobs.add, function() return nil, "no" end, { 1, 2 })
    assert.same({ "error", "no" }, { err.kind, err.value })
  end)

  it("keeps a total of false, and reports progress", function(pool)
    local reports = {}
    local view = pool:with { progress = function(...) reports[#reports + 1] = { ... } end }
    assert.is_false(view:reduce(true, jobs.is_and, jobs.is_and, { true, false, true }))
    assert.same({ 3, 3 }, reports[#reports])
  end)
end)

executors.describe("a batch", function(it)
  it("gives each item its own result, error and index", function(pool)
    for _, batch in ipairs { true, 1, 7, 5000 } do
      local view, count = pool:with { batch = batch }, 0
      assert.same(helpers.range(300), view:map(jobs.echo, tidepool.range(1, 300)))
      assert.same({ { 1 }, "a", false, 2.5 }, view:map(jobs.echo, { { 1 }, "a", false, 2.5 }))
      assert.same({ "a", "b" }, view:map(jobs.echo, ("a b"):gmatch "%a"))
      for index, ok, value in view:imap(jobs.half, helpers.range(40)) do
        count = count + 1
        assert.same({ count, index % 2 == 0 }, { index, ok })
        assert.same(
          ok and index // 2 or { "odd", index },
          ok and value or { value.message, value.index }
        )
      end
      assert.equal(40, count)
      assert.equal(3, helpers.raised(view.map, view, jobs.half, { 2, 4, 5, 6 }).index)
    end
  end)

  it("fails only the item whose result cannot travel", function(pool)
    local kinds = {}
    for index, ok, value in pool:with({ batch = 3 }):imap(jobs.coroutine_if, { false, true, false }) do
      kinds[index] = ok or value.kind
    end
    assert.same({ true, "transfer", true }, kinds)
  end)

  it("retries an item alone, as often as it may be", function(pool)
    local folder <close> = helpers.folder()
    local items, successes = { { folder "a", 1 }, { folder "b", 3 }, { folder "c", 4 } }, {}
    for index, ok in pool:with({ batch = 3, retries = 2 }):imap(jobs.fail_item_until, items) do
      successes[index] = ok
    end
    assert.same({ true, true, false }, successes)
    assert.same(
      { 1, 3, 3 },
      { jobs.runs(folder "a"), jobs.runs(folder "b"), jobs.runs(folder "c") }
    )
  end)

  it("asks retry_if, and knows its index and its attempt, as without a batch", function(pool)
    local folder <close> = helpers.folder()
    for _, batch in ipairs { false, 2 } do
      local view = pool:with { batch = batch, retries = 2 }
      assert.same({ 1, 2, 3 }, view:map(jobs.index_at, { 2, 1, 3 }))
      -- One that raises is an unread failure, for which the command exits with 1.
      local raise = not helpers.is_run_by_command and jobs.raise or nil
      for name, retry_if in pairs { never = jobs.never, raise = raise } do
        local path = folder(name .. tostring(batch))
        local _, ok, err =
          view:with({ retry_if = retry_if }):imap(jobs.fail_item_until, { { path, 2 } })()
        assert.same({ false, 1 }, { ok, jobs.runs(path) })
        helpers.contains(err, "not yet")
      end
    end
  end)

  it("keeps what it had finished before its timeout or its memory limit", function(pool)
    for kind, options in pairs { timeout = { timeout = 0.5 }, memory = { memory_limit = 1 << 20 } } do
      local outcomes = {}
      for index, ok, value in
        pool:with(options):with({ batch = 4 }):imap(jobs.misbehave, { 1, 2, kind, 4 })
      do
        outcomes[index] = ok and value or value.kind
      end
      assert.same({ 1, 2, kind, kind }, outcomes)
    end
  end, {
    needs = "`timeout`, `memory_limit`, cancelling a running task",
    if_ignored = function(pool)
      assert.same({ 1 }, pool:with({ batch = 4, timeout = 1e-9 }):map(jobs.echo, { 1 }))
    end,
  })
end)

executors.describe("data that tasks change", function(it)
  it("is an array, written in place", function(pool)
    local array = tidepool.array("i32", 100)
    pool:submit(jobs.fill_with_squares, array):get()
    assert.same({ 1, 10000 }, { array[1], array[100] })
    assert.equal(338350, pool:reduce(0, jobs.add, jobs.add, array))
    assert.is_true(pool:submit(jobs.echo, { array }):get()[1] == array)
  end, { needs = "channels, stores, arrays and moved files in a task" })

  it("is a store, updated in one step", function(pool)
    local store, futures = tidepool.store(), {}
    for i = 1, 4 do
      futures[i] = pool:submit(jobs.count_by_update, store, 200)
    end
    tidepool.all(futures)
    assert.same({ count = 800 }, store:get "totals")
  end, { needs = "channels, stores, arrays and moved files in a task" })
end)
