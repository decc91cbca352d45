local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local contains, failure = helpers.contains, helpers.failure

local Account = {}
Account.__index = Account

function Account.new(balance, log)
  local on_close = log and setmetatable({}, { __gc = function() log:send "closed" end })
  return setmetatable({ balance = balance, on_close = on_close }, Account)
end

function Account:deposit(amount)
  self.balance = self.balance + amount
  return self.balance
end

function Account.run(_, fn, ...) return fn(...) end

for _, isolation in ipairs { "state", "process", "none" } do
  describe(("an actor, under isolation = %s, #needs_own_executor"):format(isolation), function()
    local pool
    before_each(function() pool = tidepool.new { isolation = isolation, max_workers = 2 } end)
    after_each(function() pool:close(0) end)

    it("keeps its object, and runs its calls in order", function()
      local one <close>, futures = pool:actor(Account.new, 100), {}
      local other <close> = pool:actor(Account.new, 0)
      for i = 1, 50 do
        futures[i] = one:call("deposit", 1)
        other:call("deposit", 2)
      end
      assert.same({ 101, 150 }, { futures[1]:get(), futures[50]:get() })
      assert.equal(100, other:call("deposit", 0):get())
    end)

    it("goes on after a method's error, and names a method that it lacks", function()
      local account <close> = pool:with({ name = "savings" }):actor(Account.new, 1)
      assert.equal("error", failure(account:call("deposit", {})).kind)
      local line = debug.getinfo(1, "l").currentline + 1
      local err = failure(account:call "withdraw")
      contains(
        err.message,
        ("actor_spec.lua:%d: actor 'savings' has no method 'withdraw'"):format(line)
      )
      helpers.refuses("actor 'savings' takes a method's name first", account.call, account)
      assert.equal(2, account:call("deposit", 1):get())
    end)

    it("leaves a method's own error as it is, whatever its words", function()
      local odd <close> = pool:actor(function()
        return { go = function() error("has no method 'x'", 0) end }
      end)
      assert.equal("has no method 'x'", failure(odd:call "go").message)
    end)

    it("has ended if it could not be made, and is not made again", function()
      local tries = tidepool.store()
      local account <close> = pool:with({ name = "savings", retries = 3 }):actor(
        function() return nil, "no database, try " .. tries:add "n" end
      )
      for _ = 1, 2 do
        local err = failure(account:call "deposit")
        assert.equal("closed", err.kind)
        assert.matches(
          "actor_spec.lua:%d+: actor 'savings' has ended: .*no database, try 1",
          err.message
        )
      end
    end)

    it("finishes what it has accepted when it is closed, and then refuses", function()
      local account = pool:with({ name = "savings" }):actor(Account.new, 0)
      local future = account:call("deposit", 5)
      account:close()
      assert.equal(5, future:get(0))
      local err = helpers.raised(function() account:call("deposit", 1) end)
      assert.equal("closed", err.kind)
      assert.matches("actor_spec.lua:%d+: actor 'savings' is closed", err.message)
      helpers.has_counts(pool, { submitted = 2, completed = 2 })
    end)

    it("gives its calls the options of its view", function()
      local account <close> = pool:with({ name = "savings", retries = 2 }):actor(Account.new, 0)
      local function third_time()
        return assert(tidepool.current().attempt == 3 and tidepool.current().name)
      end
      contains(account:call("run", third_time):get(), "savings")
      helpers.refuses(
        "'key' cannot go with an actor",
        function() pool:with({ key = 1 }):actor(print) end
      )
    end)

    if isolation == "none" then return end

    it("outlasts the workers, and runs init first", function()
      pool =
        tidepool.new { isolation = isolation, keep_alive = 0, init = function() _G.start = 7 end }
      local account <close> = pool:actor(function() return Account.new(_G.start) end)
      for expected = 8, 10 do
        assert.equal(expected, account:call("deposit", 1):get())
        helpers.eventually(function() return pool:stats().workers == 0 end)
      end
    end)

    it("ends when a running call is stopped, but not when a waiting one is", function()
      local gate <close> = helpers.gate()
      local account <close> = pool:with({ retries = 1 }):actor(Account.new, 0)
      local running, dropped, next_one =
        account:call("run", gate.pass), account:call "deposit", account:call("deposit", 1)
      gate.await_arrivals(1)
      dropped:cancel()
      gate.let_one_through()
      assert.equal(1, next_one:get())
      running = running:wait() and account:call("run", gate.pass)
      local waiting = account:call("deposit", 1)
      gate.await_arrivals(1)
      running:cancel()
      local err = failure(waiting)
      assert.equal("closed", err.kind)
      assert.matches("has ended: task '.*:run' of pool .* was cancelled", err.message)
    end)

    it("ends at its timeout or its memory limit, which no retry hides", function()
      for kind, options in pairs { timeout = { timeout = 0.3 }, memory = { memory_limit = 1 << 20 } } do
        local account <close> = pool:with(options):with({ retries = 1 }):actor(Account.new, 0)
        assert.equal(kind, failure(account:call("run", require("jobs").misbehave, kind)).kind)
        assert.equal("closed", failure(account:call("deposit", 1)).kind)
      end
    end)

    it("has its state closed by close, by its collection, and by the pool's end", function()
      local log = tidepool.channel()
      pool:actor(Account.new, 0, log):close()
      assert.equal("closed", log:receive(0))
      local function use_once() return pool:actor(Account.new, 0, log):call("deposit", 3) end
      local future = use_once()
      collectgarbage()
      assert.same({ 3, "closed" }, { future:get(), (log:receive(60)) })
      local kept = pool:actor(Account.new, 0, log)
      pool:close()
      assert.same({ "closed" }, helpers.drain(log))
      assert.equal("closed", helpers.raised(kept.call, kept, "deposit").kind)
    end)
  end)
end

describe("an actor in a worker process #needs_own_executor", function()
  it("has a process of its own, and ends with it", function()
    local pool <close>, native = tidepool.single { isolation = "process" }, require "native"
    local one, other = pool:actor(Account.new, 0), pool:actor(Account.new, 0)
    local id = one:call("run", native.id):get()
    assert.is_true(id ~= other:call("run", native.id):get() and id ~= pool:submit(native.id):get())
    os.execute("kill -KILL " .. id)
    assert.equal("crashed", failure(one:call("deposit", 1)).kind)
    contains(failure(one:call("deposit", 1)).message, "SIGKILL")
    assert.equal(1, other:call("deposit", 1):get())
    assert.equal("transfer", helpers.raised(pool.submit, pool, print, other).kind)
  end)
end)

describe("actors on threads #needs_pool_in_task", function()
  it("travel, and call each other on one worker", function()
    local pool <close> = tidepool.single()
    local bank, client = pool:actor(Account.new, 0), pool:actor(Account.new, 0)
    local function pay(actor) return actor:call("deposit", 5):get() end
    assert.equal(5, client:call("run", pay, bank):get())
    assert.same({ 10, 15 }, pool:map(pay, { bank, bank }))
    assert.is_true(client:call("run", function() return bank end):get() == bank)
  end)

  for _, workers in ipairs { 1, 3 } do
    it(("that wait for each other are told at once, on %d worker(s)"):format(workers), function()
      local pool <close> = tidepool.new { max_workers = workers }
      local ping, pong =
        pool:with({ name = "ping" }):actor(Account.new),
        pool:with({ name = "pong" }):actor(Account.new)
      local function call_ping() return ping:call("run", type, 1):get() end
      local err = failure(ping:call("run", function() return pong:call("run", call_ping):get() end))
      assert.matches(
        "actor_spec.lua:%d+: this wait can never end: it is for actor 'p.ng', which waits for actor 'p.ng'",
        err.message
      )
      contains(
        failure(ping:call("run", call_ping)),
        "it is for actor 'ping', which is waiting here"
      )
      contains(
        failure(ping:call("run", function() pool:submit(call_ping):get() end)),
        "can never end"
      )
      contains(
        failure(ping:call("run", function() tidepool.all { ping:call("run", type, 1) } end)),
        "can never end"
      )
      assert.equal("number", pong:call("run", call_ping):get())
      ping:call("run", function() ping:close() end):get()
    end)
  end

  it("are not ended by the cancel of a caller", function()
    local pool <close> = tidepool.new()
    local gate <close> = helpers.gate()
    local account = pool:actor(Account.new, 0)
    local caller = tidepool.single():submit(function() account:call("run", gate.pass):get() end)
    gate.await_arrivals(1)
    caller:cancel()
    caller:wait()
    gate.open()
    assert.equal(1, account:call("deposit", 1):get())
  end)

  for _, case in ipairs { "is the second", "is the oldest in a full queue" } do
    it("finish their calls before a close returns that " .. case, function()
      local pool <close> = tidepool.single { queue_limit = 1, on_full = "drop_oldest" }
      local closers <close> = tidepool.new { max_workers = 2 }
      local gate <close> = helpers.gate()
      local steps = tidepool.store()
      local account = pool:actor(Account.new, 0)
      pool:wait_idle()
      account:call("run", function() return gate.pass(), steps:add "finished" end)
      gate.await_arrivals(1)
      local function close() return account:close(), steps:get "finished" end
      local closer = closers:submit(close)
      helpers.eventually(function() return pool:stats().queued == 1 end)
      if case == "is the second" then
        closer = closers:submit(close)
        helpers.eventually(function() return closer:wait(0) or pool:stats().queued == 2 end)
      else
        assert.equal("rejected", failure(pool:submit(math.abs, 1)).kind)
      end
      gate.open()
      assert.equal(1, select(2, closer:get()))
    end)
  end

  it("are closed without a worker when they have no calls", function()
    local pool <close>, log = tidepool.single(), tidepool.channel()
    local closers <close> = tidepool.single()
    local gate <close> = helpers.gate()
    local account = pool:actor(Account.new, 0, log)
    pool:submit(gate.pass)
    gate.await_arrivals(1)
    closers:submit(function() account:close() end):get(60)
    assert.equal("closed", log:receive(0))
  end)

  it("leave time for the other handlers of a stopped task that closes one", function()
    local pool <close>, log = tidepool.single(), tidepool.channel()
    local owner = pool:submit(function()
      local _ <close> = setmetatable({}, { __close = function() log:send "outer" end })
      local account <close> = pool:actor(Account.new, 0, log)
      log:send(account:call("deposit", 1):get())
      tidepool.channel():receive()
    end)
    assert(log:receive(60) and owner:cancel() and owner:wait())
    assert.same({ "closed", "outer" }, helpers.drain(log))
  end)

  for _, ending in ipairs { "shutdown", "shutdown_now" } do
    it("have their states closed when the script's close returns after " .. ending, function()
      local pool <close>, log = tidepool.single(), tidepool.channel()
      local gate <close> = helpers.gate()
      local function finalize()
        gate.pass()
        repeat
          local stat <close> = io.open "/proc/self/stat"
        until stat:read("a"):find "%) S"
        log:send "closed"
      end
      local account = pool:actor(function() return setmetatable({}, { __gc = finalize }) end)
      pool:wait_idle()
      pool[ending](pool)
      gate.await_arrivals(1)
      gate.open()
      account:close()
      assert.equal("closed", log:receive(0))
    end)
  end

  it("may be closed by a task that their finalizer waits for, as their pool ends", function()
    local run = helpers.script [[
      local pool, closers = tidepool.single(), tidepool.single()
      local account = pool:actor(function()
        return { keep = function(self, me)
          local function close() me:close() return "closed" end
          setmetatable(self, { __gc = function() print(closers:submit(close):get()) end })
        end }
      end)
      account:call("keep", account):get()
      pool:close()
    ]]
    assert.same({ 0, "closed\n" }, { run.status, run.out })
  end)

  it("leave time for the other handlers of a stopped call that closes its own actor", function()
    local pool <close>, log = tidepool.single(), tidepool.channel()
    local account = pool:actor(Account.new, 0)
    local call = account:call("run", function()
      local _ <close> = setmetatable({}, { __close = function() log:send "outer" end })
      local _ <close> = account
      log:send "started"
      tidepool.channel():receive()
    end)
    assert(log:receive(60))
    pool:shutdown_now()
    call:wait()
    assert.equal("outer", log:receive(0))
  end)

  it("leave no thread unjoined when a pool's end closes one that owns a pool", function()
    local run = helpers.script [[
      local log = tidepool.channel()
      local function stacks_after(rounds)
        for _ = 1, rounds do
          local pool = tidepool.single()
          local owner = pool:actor(function()
            local inner = tidepool.single()
            inner:submit(math.abs, 1):get()
            return setmetatable({}, { __gc = function() inner:close() log:send(true) end })
          end)
          pool:wait_idle()
          pool:shutdown()
          assert(log:receive() and owner)
        end
        return select(2, io.open("/proc/self/maps"):read("a"):gsub("%-%-%-p", ""))
      end
      local before = stacks_after(10)
      print(stacks_after(60) - before < 30)
    ]]
    assert.equal("true\n", run.out)
  end)

  it("do not make a close wait for a stuck call #needs_stuck_worker", function()
    local run = helpers.script [[
      local pool, fifo = tidepool.new { max_workers = 2 }, os.tmpname()
      os.execute(("rm %s; mkfifo %s"):format(fifo, fifo))
      local actor = pool:with({ timeout = 0.2 }):actor(function() return { open = function() io.open(fifo) end } end)
      actor:call "open"
      actor:close()
      actor:close()
      print(pool:stats().stuck)
      io.open(fifo, "w"):close()
      os.remove(fifo)
    ]]
    assert.equal("1\n", run.out)
  end)

  it("work in a sandbox, and are freed down a long chain", function()
    local sandbox <close> =
      tidepool.new { sandbox = true, isolation = os.getenv "ISOLATION" or "state" }
    contains(
      failure(sandbox:actor(Account.new):call("run", function() return io.open "README.md" end)),
      "io"
    )
    local pool <close>, log = tidepool.new(), tidepool.channel()
    local head = pool:actor(Account.new, 0, log)
    for _ = 1, 1000 do
      head = pool:actor(Account.new, head)
    end
    pool:wait_idle()
    collectgarbage()
    head:close()
    assert.equal("closed", log:receive(60))
  end)

  it("whose call nothing can end do not hold up the script's end", function()
    local run = helpers.script [[
      local actor = tidepool.new():actor(function() return { wait = function() tidepool.channel():receive() end } end)
      actor:call "wait"
    ]]
    contains(run.err, "left in a wait that nothing can end")
  end)
end)

describe("a task that waits for an actor #needs_own_executor", function()
  it("is told of a circle through `all`", function()
    local pool <close> = tidepool.new { isolation = "state", max_workers = 2 }
    local one, other = pool:actor(Account.new, 0), pool:actor(Account.new, 0)
    local started = tidepool.store()
    local function wait_for(actor)
      started:add "calls"
      repeat
      until started:get "calls" == 2
      return (pcall(tidepool.all, { actor:call("deposit", 1) }))
    end
    local first, second = one:call("run", wait_for, other), other:call("run", wait_for, one)
    assert.are_not.equal(first:get(60), second:get(60))
  end)
end)
