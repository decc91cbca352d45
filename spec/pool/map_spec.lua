local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local range, raised, refuses = helpers.range, helpers.raised, helpers.refuses

local function double(x) return 2 * x end

local function counter(limit)
  local source = { pulled = 0 }
  return setmetatable(source, {
    __call = function()
      source.pulled = source.pulled + 1
      return source.pulled <= limit and source.pulled or nil
    end,
  })
end

local function collect(...)
  local rows = {}
  for index, ok, value in ... do
    rows[#rows + 1] = { index, ok, ok and value or value.kind }
  end
  return rows
end

describe("maps", function()
  local pool
  before_each(function() pool = tidepool.new { max_workers = 4 } end)
  after_each(function() pool:close() end)

  it(
    "give a list that cjson takes for one",
    function() assert.equal("[2,4]", require("cjson").encode(pool:map(double, { 1, 2 }))) end
  )

  it("give first results in order, as a plain list", function()
    assert.same(range(3000), pool:map(function(x) return x, "dropped" end, range(3000)))
    assert.same(
      { {}, { false } },
      { pool:map(double, {}), pool:map(function(x) return x end, { false }) }
    )
  end)

  it("take lists, shared lists, callables and iterators with their state", function()
    assert.same({ 2, 4 }, pool:map(double, tidepool.share { 1, 2 }))
    assert.same({ 2, 4 }, pool:map(double, counter(2)))
    assert.same({ 2, 4 }, pool:map(double, require "pl.List" { 1, 2 }))
    assert.same({ 2, 4 }, pool:map(double, utf8.codes "ab"))
  end)

  it("refuse any other table", function()
    refuses("has the key 'name'", pool.map, pool, double, { 1, name = 2 })
    refuses("has the key 'a'", pool.imap, pool, double, tidepool.share { a = 1 })
    refuses("must be a list", pool.map, pool, double, { 1, nil, 3 })
    refuses("got string", pool.map, pool, double, "abc")
    refuses("pass the list itself", pool.map, pool, double, ipairs { 1 })
    refuses("must be a function", pool.map, pool, { 1 }, double)
    refuses("options go in pool:with", pool.map, pool, double, { 1 }, { ordered = false })
  end)

  it("give each item its own state and its own copy of the function, made at the call", function()
    local calls = 0
    local step = pool:imap(function()
      calls, _G.seen = calls + 1, (_G.seen or 0) + 1
      return calls + _G.seen
    end, range(50))
    calls = 100
    for _, _, value in step do
      assert.equal(2, value)
    end
  end)

  it("raise the first failure with its index, and cancel the rest", function()
    local err = raised(
      pool.map,
      pool,
      function(x) return x == 3 and error "bad" or tidepool.sleep(math.huge) end,
      range(100)
    )
    assert.same({ "error", 3 }, { err.kind, err.index })
    assert.is_true(pool:wait_idle(60))
    helpers.has_counts(pool, { completed = 0, failed = 1 })
  end)

  it("raise for an item that cannot travel, with its index", function()
    local err = raised(pool.map, pool, type, { 1, coroutine.create(print), 3 })
    assert.same({ "transfer", 2 }, { err.kind, err.index })
  end)

  it("count `nil, reason` as a failure, and a bare nil as a result", function()
    local err = raised(pool.map, pool, function() return nil, "bad record" end, { 1 })
    assert.same({ "error", "bad record", "bad record" }, { err.kind, err.message, err.value })
    assert.same({}, pool:map(function() end, { 1 }))
  end)

  it(
    "go on past failures in imap, an item that cannot travel included",
    function()
      assert.same(
        { { 1, true, 2 }, { 2, false, "error" }, { 3, false, "transfer" }, { 4, true, 8 } },
        collect(pool:imap(double, { 1, {}, io.open "/dev/null", 4 }))
      )
    end
  )

  it("yield as items finish when not ordered", function()
    local turn, order = tidepool.channel(), {}
    for index in
      pool
        :with({ ordered = false })
        :imap(function(x) return x == 1 and turn:receive() end, { 1, 2 })
    do
      order[#order + 1] = index
      turn:send(true)
    end
    assert.same({ 2, 1 }, order)
  end)

  it("are lazy, with at most a window in flight", function()
    local source = counter(200)
    local step = pool:with({ window = 5 }):imap(double, source)
    assert.equal(0, source.pulled)
    for index in step do
      assert.is_true(source.pulled - index <= 5)
    end
    assert.equal(201, source.pulled)
  end)

  it("keep every worker busy by default, and overflow no queue", function()
    local wide <close> = tidepool.new { max_workers = 40, queue_limit = 0, on_full = "reject" }
    local arrived, opened = tidepool.channel(), tidepool.channel()
    local results = wide:map(function(x)
      if arrived:send(true) and #arrived >= 40 then opened:close() end
      return opened:receive(60) or #arrived >= 40 and x
    end, range(300))
    assert.same(range(300), results)
  end)

  it("fail the items that a full pool rejects, and raise when it is shut down", function()
    local full <close> = tidepool.single { queue_limit = 0, on_full = "reject" }
    local gate <close> = helpers.gate()
    full:submit(gate.pass)
    assert.same({ { 1, false, "rejected" } }, collect(full:imap(double, { 1 })))
    full:shutdown()
    assert.equal("rejected", raised(collect, full:imap(double, counter(math.huge))).kind)
  end)

  it("cancel what is in flight, and close the file, on break", function()
    local folder <close> = helpers.folder()
    local lines, _, _, file = io.lines(helpers.write(folder "lines", ("x\n"):rep(1000)))
    local first = tidepool.channel()
    first:send(true)
    local function task() return first:receive() end
    for _, ok in pool:with({ ordered = false }):imap(task, lines, nil, nil, file) do
      if ok then break end
    end
    assert.is_true(pool:wait_idle(60))
    assert.same({ 1, "closed file" }, { pool:stats().completed, io.type(file) })
  end)

  it("deliver the items before an iterator's error, then raise it", function()
    local source, got = counter(3), {}
    refuses("disk failed", function()
      for index in pool:imap(double, function() return source() or error "disk failed" end) do
        got[index] = index
      end
    end)
    assert.same(range(3), got)
  end)

  it("let an iterator yield", function()
    local job = coroutine.wrap(function()
      return pool:map(double, function() return coroutine.yield() end)
    end)
    job()
    job(21)
    assert.same({ 42 }, job(nil))
  end)

  it("apply a view's options to each item", function()
    local attempts = tidepool.channel()
    local view = pool:with { retries = 1, window = 1, memory_limit = 1e6 }
    assert.same(
      { { 1, true, 2 }, { 2, false, "memory" } },
      collect(view:imap(function(size)
        if attempts:send(1) and #attempts == 1 then return nil, "again" end
        return #("x"):rep(size)
      end, { 2, 1e8 }))
    )
  end)

  describe("with progress", function()
    it("call back on the submitter, with the total if it is known", function()
      local calls = {}
      local view = pool:with { progress = function(...) calls[#calls + 1] = { ... } end }
      view:map(double, { 1, 2 })
      view:map(double, counter(1))
      assert.same({ { 1, 2 }, { 2, 2 }, { 1 } }, calls)
    end)

    local source = [[
      local view = tidepool.single():with { progress = true, name = "né\n" }
      view:map(tidepool.sleep, { 0.11, 0.11, 0 })
      view:map(string.len, ("a b"):gmatch "%a")
    ]]

    it("draw a bar with count, rate and time left on a terminal", function()
      local screen = helpers.script_on_terminal(source).out
      assert.matches("\rné  %[#+%-+%] 1/3  [%d.]+/s  0:%d%d left", screen)
      assert.matches("%[#+%] 3/3  [%d.]+/s  in 0:%d%d.*\n.*\rné  2  [%d.]+/s", screen)
    end)

    for name, interpreter in pairs(helpers.interpreters) do
      it(
        "keep the bar below what tasks and the script print in " .. name .. " #needs_one_process",
        function()
          local screen = helpers.script_on_terminal(
            [[
          local function shout(n) io.write("task ", n) io.stderr:write "\n" print("again") end
          for n in tidepool.single():with({ progress = true, window = 1 }):imap(shout, { 1, 2 }) do
            print("script " .. n)
          end
        ]],
            interpreter
          ).out
          local shown = screen:gsub("[^\n]*\r\27%[K", ""):gsub("\r\n", "\n")
          assert.matches(
            "^task 1\nagain\nscript 1\ntask 2\nagain\nscript 2\n\r%[.*2/2[^\n]*\n$",
            shown
          )
        end
      )
    end

    it(
      "stay silent when piped",
      function() assert.same({ status = 0, out = "", err = "" }, helpers.script(source)) end
    )
  end)
end)

describe("a map that is misused", function()
  it("closes its iterator's closing value when it cannot start", function()
    local pool <close>, file = tidepool.new(), io.open "/dev/null"
    for _, method in ipairs { "map", "imap" } do
      for _, task in ipairs { "no function", function() return file end } do
        local lines, state, control, closing = io.lines "LICENSE"
        helpers.raised(pool[method], pool, task, lines, state, control, closing)
        assert.equal("closed file", io.type(closing))
      end
    end
  end)
end)
