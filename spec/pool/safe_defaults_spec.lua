local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local raised, refuses = helpers.raised, helpers.refuses

local function add(total, number) return total + number end
local function forgets(total, number) local _ = total and total + number end

describe("reduce", function()
  local pool
  before_each(function() pool = tidepool.new() end)
  after_each(function() pool:close() end)

  it("refuses an initial value that is not neutral, before it starts", function()
    local function add_sums(one, other) one.of.sum = one.of.sum + other.of.sum end
    local function concatenate(one, other) return one .. other end
    refuses("changes initial from 100 to 200", pool.reduce, pool, 100, add, add, { 1 })
    refuses(
      "initial.of.sum from 1 to 2",
      pool.reduce,
      pool,
      { of = { sum = 1 } },
      add,
      add_sums,
      {}
    )
    refuses('from "x" to "xx"', pool.reduce, pool, "x", concatenate, concatenate, { "a" })
    helpers.has_counts(pool, { submitted = 0 })
  end)

  it("takes one that is, or of which merge cannot tell", function()
    assert.equal(100, pool:reduce(100, math.max, math.max, { 1, 2 }))
    local function mean(one, other)
      return {
        n = one.n + other.n,
        mean = (one.mean * one.n + other.mean * other.n) / (one.n + other.n),
      }
    end
    local function step(total, x) return mean(total, { n = 1, mean = x }) end
    assert.equal(2, pool:reduce({ n = 0, mean = 0.0 }, step, mean, { 1, 3 }).mean)
    assert.equal(3, pool:reduce(nil, function(sum, x) return (sum or 0) + x end, add, { 1, 2 }))
    local ring = { show = function() end, [{}] = true }
    ring.next = ring
    local total = pool:reduce(ring, function() end, function() end, { 1, 2 })
    assert.equal(total, total.next)
  end)

  it("fails if a step or a merge forgets to return a total that it cannot change", function()
    refuses(
      "a step of reduce must return the total, which is a number",
      pool.reduce,
      pool,
      0,
      forgets,
      add,
      { 1 }
    )
    refuses(
      "a step of reduce must return the total, which is nil",
      pool.reduce,
      pool,
      nil,
      forgets,
      add,
      { 1 }
    )
    refuses("a merge of reduce must return the total", pool.reduce, pool, 0, add, forgets, { 1, 2 })
    assert.is_nil(pool:reduce(nil, function(total) return total end, math.max, { 1 }))
  end)

  it("gives a line of the script's for an error in a step", function()
    assert.matches(
      "^[^:]*defaults_spec.lua:%d+: bad argument",
      raised(function() return (pool:reduce("", string.rep, math.max, { {} })) end).message
    )
    assert.matches(
      "defaults_spec.lua:%d+",
      raised(pool.reduce, pool, 0, function() return nil, "no" end, add, { 1 }).traceback
    )
  end)
end)

describe("a map", function()
  it("refuses what follows its list, and names parentheses", function()
    local pool <close> = tidepool.new()
    refuses("in parentheses", pool.map, pool, math.abs, { 1 }, 10)
    refuses("in parentheses", pool.imap, pool, math.abs, { 1 }, {})
  end)

  it("refuses an iterator's second value, if the function has a parameter for it", function()
    local pool <close> = tidepool.new()
    refuses(
      "only the iterator's first value",
      pool.map,
      pool,
      function(_, value) return value end,
      pairs { 7 }
    )
    refuses(
      "only the iterator's first value",
      pool.reduce,
      pool,
      0,
      function(sum, _, value) return sum + value end,
      add,
      pairs { 7 }
    )
    assert.same({ 1 }, pool:map(function(key) return key end, pairs { 7 }))
    assert.same(
      { "a!" },
      pool:map(function(word, mark) return word .. (mark or "!") end, ("a"):gmatch ".")
    )
  end)

  it("shows only the user's frames", function()
    local run = helpers.script [[
      local pool = tidepool.new()
      print(select(2, pcall(pool.map, pool, type, { io.open '/dev/null' })).traceback)
      pool:map(type, { a = 1 })]]
    for text in (run.out .. run.err):gmatch "\n\t([^\n]*)" do
      assert(text:find "job.lua:%d" or text:find "'map'" or text:find "'pcall'", text)
    end
    helpers.contains(run.err, "job.lua:3: in main chunk")
  end)

  it("does not reject its own items while others are retried #needs_pool_in_task", function()
    local pool <close> = tidepool.new { max_workers = 1, queue_limit = 1, on_full = "reject" }
    local gate <close> = helpers.gate()
    local function fail_once(item)
      if item <= 2 and tidepool.current().attempt == 1 then error(gate.pass "once") end
      -- Both retries fill the pool until the second batch has been offered.
      repeat
        local stats = pool:stats()
      until stats.submitted + stats.rejected >= 4
      return item
    end
    local results, last = {}, 0
    for index, ok, value in
      pool:with({ batch = 2, retries = 1 }):imap(fail_once, function()
        if last == 2 then
          gate.open()
          pool:wait_idle()
        end
        last = last + 1
        return last <= 4 and last or nil
      end)
    do
      results[index] = ok and value
    end
    assert.same({ 1, 2, 3, 4 }, results)
  end)
end)

describe("a transfer error ends with a cure that works", function()
  local function cure(options, ...)
    local pool <close> = tidepool.new(options)
    return helpers.transfer_refusal(pool, ...):match ".*[;:] (.*)"
  end

  it("for each kind of value", function()
    local pipe <close>, socket = io.popen "true", require("socket").tcp4()
    helpers.contains(cure({}, type, pipe), "send the command and run it there")
    helpers.contains(cure({}, type, socket), "tidepool.move(socket)")
    helpers.contains(cure({}, type, ("a"):gmatch "."), "give it to a map as the items")
    helpers.contains(cure({}, coroutine.create, print), "return the data")
    helpers.contains(
      cure({ sandbox = true, isolation = "state" }, type, io.tmpfile()),
      "only plain data"
    )
    helpers.contains(
      cure(
        {},
        type,
        setmetatable({}, {
          __transfer = function()
            return function() end
          end,
        })
      ),
      "correct the function"
    )
    socket:close()
  end)

  it("for a module's private connection", function()
    local run = helpers.script [[
      package.preload.log = load "local file = io.open '/dev/null' return { size = function() return file:seek 'end' end }"
      local log = require "log"
      local _, err = tidepool.new():submit(function() return log.size() end):result()
      local init = load(err.message:match "`init`: (.*)")
      print(tidepool.new({ init = init }):submit(function() return log.size() end):get())]]
    assert.same({ status = 0, out = "0\n", err = "" }, run)
  end)
end)

describe("store:update", function()
  it("keeps the value if its function returns nothing, or nil and a reason", function()
    local store = tidepool.store()
    store:set("list", { 1 })
    store:set("balance", 5)
    assert.same({ 1, 2 }, store:update("list", function(list) list[2] = 2 end))
    assert.same({ nil, "full" }, {
      store:update("list", function(list)
        list[3] = 3
        return nil, "full"
      end),
    })
    assert.equal(5, store:update("balance", function() end))
    assert.is_nil(store:update("absent", function() end))
    assert.same({ list = { 1, 2 }, balance = 5 }, store:snapshot())
  end)
end)

describe("a time that has passed", function()
  it("is 0 for a wait or a delay", function()
    local pool <close>, channel = tidepool.new(), tidepool.channel()
    local never, done = pool:after(1000, print), pool:after(-1, math.abs, -1)
    assert.equal(1, done:get())
    assert.equal(1, done:get(-math.huge))
    assert.equal("pending", raised(never.get, never, -1).kind)
    assert.equal("pending", raised(tidepool.await, never, -1).kind)
    assert.same({ nil, "timeout" }, { channel:receive(-0.5) })
    tidepool.sleep(-1)
    assert.equal("pending", raised(tidepool.all, { never }, -1).kind)
  end)
end)

describe("all and any", function()
  it("count the other failures, and give the next one's message", function()
    local pool <close>, futures = tidepool.new(), {}
    for i = 1, 3 do
      futures[i] = pool:submit(error, "failure " .. i)
      futures[i]:wait()
    end
    for _, combine in ipairs { tidepool.all, tidepool.any } do
      assert.equal(
        "failure 1 (2 others have failed too, the next: failure 2)",
        raised(combine, futures).message
      )
    end
  end)
end)

describe("a repeating task", function()
  it("goes on though nothing else holds its pool", function()
    local ticks = tidepool.channel(0)
    local future = tidepool.new():every(0.001, function() ticks:send(true) end)
    for _ = 1, 3 do
      collectgarbage()
      assert(ticks:receive(60))
    end
    assert.is_true(future:cancel())
  end)
end)

describe("a task on a thread #needs_own_executor", function()
  local CHANGES = {
    chdir = function() return require("lfs").chdir "/" end,
    ["uv.chdir"] = function() return require("luv").chdir "/" end,
    os_setenv = function() return require("luv").os_setenv("TIDEPOOL_SPEC", "set") end,
    ["a borrowed chdir"] = function() return require("pl.path").chdir "/" end,
  }
  for name, change in pairs(CHANGES) do
    it("cannot change the whole process by " .. name .. ", as one in a process can", function()
      local threads <close> = tidepool.new { isolation = "state" }
      local processes <close> = tidepool.new { isolation = "process" }
      local before = require("lfs").currentdir()
      helpers.contains(helpers.failure(threads:submit(change)), 'isolation = "process"')
      assert.is_truthy(processes:submit(change):get())
      assert.same({ before }, { require("lfs").currentdir(), os.getenv "TIDEPOOL_SPEC" })
    end)
  end
end)

describe("sandbox = true #needs_own_executor", function()
  it("stops a slow pattern, since it means worker processes", function()
    local run = helpers.script [[
      tidepool.defaults {}
      local pool <close> = tidepool.new { sandbox = true, timeout = 0.05, max_workers = 1 }
      print(select(2, pool:submit(string.find, ("a"):rep(60), ("a*"):rep(30) .. "b"):result()).kind)
      print(pool:with({ timeout = 60 }):submit(math.abs, -1):get(), pool:stats().stuck)]]
    assert.same({ status = 0, out = "timeout\n1\t0\n", err = "" }, run)
  end)

  it("names threads where there can be no such process #plain", function()
    local run = helpers.script(
      "tidepool.defaults {} tidepool.new { sandbox = true }",
      "TIDEPOOL_WORKER=/absent " .. helpers.stock_lua
    )
    helpers.contains(run.err, 'Add isolation = "state"')
  end)
end)

for name, interpreter in pairs(helpers.interpreters) do
  describe("in " .. name, function()
    local function ending(source)
      local run = helpers.script(
        "local pool, gate = tidepool.new(), tidepool.channel() " .. source,
        interpreter
      )
      return { run.status, run.out }, run.err
    end

    it("os.exit finishes accepted work, or cancels it for a status that is not 0", function()
      local waits =
        "local _ <close> = gate pool:submit(function() gate:receive() print 'saved' end) "
      assert.same({ 0, "saved\n" }, (ending(waits .. "os.exit(0)")))
      local outcome, err = ending(waits .. "os.exit(3)")
      assert.same({ 3, "" }, outcome)
      helpers.contains(err, "cancelled 1 unfinished")
    end)

    it("os.exit gives 1 for an unread failure, or a task that can never finish", function()
      assert.same({ 1, "" }, (ending "pool:submit(error) os.exit(true)"))
      assert.same({ 1, "" }, (ending "pool:submit(function() gate:receive() end) os.exit()"))
    end)

    it("an inline task fails in a wait that only the script could end", function()
      local _, err = ending [[
        local small = tidepool.channel(1)
        tidepool.new({ isolation = "none" }):submit(function() small:send(1) small:send(2) end):get()]]
      helpers.contains(err, 'can never end, since with isolation = "none"')
    end)
  end)
end

describe("tidepool.lines", function()
  it("refuses what is not text, and names the pipe for gzip", function()
    local folder <close> = helpers.folder()
    assert(os.execute("seq 1000 | gzip > " .. folder "n.gz"))
    refuses('io.popen "gzip -dc FILE"', tidepool.lines, folder "n.gz")
    refuses(
      "it is not text",
      tidepool.lines,
      helpers.write(folder "book.xlsx", "PK\3\4\20\0\6\0\n")
    )
    local pool <close>, pipe = tidepool.new(), io.popen("gzip -dc " .. folder "n.gz")
    assert.equal(500500, pool:reduce(0, add, add, tidepool.lines(pipe)))
    assert.is_true(pipe:close())
  end)

  it("fails if its command does, even after that has closed its output", function()
    local pool <close>, pipe = tidepool.new(), io.popen "echo 1; exec >&-; sleep 0.05; exit 3"
    refuses("its command has failed", pool.reduce, pool, 0, add, add, tidepool.lines(pipe))
    assert.equal(3, select(3, pipe:close()))
  end)

  it("gives the whole of a last line that was being written", function()
    local folder <close> = helpers.folder()
    local lines = tidepool.lines(helpers.write(folder "log", "3\n12"))
    io.open(folder "log", "a"):write("34\n5\n"):close()
    assert.same({ "3", "1234" }, { lines(), lines(), lines() })
  end)
end)

describe("a file that tasks append to", function()
  it("gets long lines whole, though each takes several writes", function()
    local pool <close>, folder = tidepool.new { max_workers = 2 }, helpers.folder()
    local _ <close>, path, gate = folder, folder "log", helpers.gate()
    local function append(letter)
      local log <close> = io.open(path, "a")
      log:write(letter:rep(200000)):write(gate.pass(letter)):write "\n"
    end
    local futures = { pool:submit(append, "a"), pool:submit(append, "b") }
    gate.await_arrivals(2)
    gate.open()
    tidepool.all(futures)
    for line in io.lines(path) do
      assert(line == line:sub(1, 1):rep(200001), "a line is torn")
    end
    assert.equal(400004, #helpers.read(path))
  end)
end)

describe("a C call that never returns", function()
  local STUCK = [[
    local pool = tidepool.new { timeout = 0.1, max_workers = 1 }
    pool:submit(function() return (("a"):rep(60):find(("a*"):rep(30) .. "b")) end):result() ]]

  it("is counted in a profile #plain", function()
    local run = helpers.script(STUCK, helpers.host .. " --profile /dev/null")
    assert(tonumber(run.err:match "(%d+) samples") > 0, run.err)
  end)

  it("is not to be cured by more workers #needs_stuck_worker #plain", function()
    local run = helpers.script(STUCK .. "pool:submit(print):wait(3.5)")
    helpers.contains(run.err, 'give its socket a timeout, or use isolation = "process"')
  end)
end)
