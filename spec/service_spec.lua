local helpers = require "spec.helpers"
local tidepool = require "tidepool"

-- Gives a script `kill(name)`, which returns once the signal is on its way.
local KILL = [[
  local function kill(name) require("probe").signal(({ hup = 1, int = 2, usr1 = 10, usr2 = 12, term = 15 })[name]) end
]]

describe("pool:close", function()
  it("cancels what is left at its timeout, and says if there was any", function()
    local pool, quick = tidepool.single(), tidepool.single()
    local futures =
      { pool:submit(tidepool.sleep, 1000), pool:submit(print), pool:after(1000, print) }
    assert.is_false(pool:close(0.001))
    for _, future in ipairs(futures) do
      assert.equal("cancelled", future:status())
    end
    quick:submit(type, 1)
    quick:every(1000, print)
    assert.is_true(quick:with({}):close(1000))
    assert.is_true(quick:close())
    helpers.refuses("timeout must be", pool.close, pool, "soon")
  end)
end)

for name, interpreter in pairs(helpers.interpreters) do
  describe("tidepool.signals, in " .. name .. ",", function()
    it("delivers to every channel in place of the usual effect, until they are closed", function()
      local source = [[
        local all, term = tidepool.signals("TERM", "INT", "HUP", "USR1", "USR2"), tidepool.signals "TERM"
        for name in ("hup usr2 int usr1 term"):gmatch "%S+" do
          kill(name)
          io.write(all:receive(), " ")
        end
        all:close()
        kill "term"
        print(term:receive(), term:receive())
        io.stdout:flush()
        term:close()
        kill "term"
        tidepool.sleep(1000)
      ]]
      local run = helpers.script(KILL .. source, interpreter)
      assert.same({ 143, "HUP USR2 INT USR1 TERM TERM\tTERM\n" }, { run.status, run.out })
    end)

    it("keeps a task waiting past the script's end, and spares its commands", function()
      local source = [[
        local pool, signals, ending = tidepool.new(), tidepool.signals "INT", tidepool.channel()
        pool:submit(function()
          local cat = io.popen("cat", "w")
          cat:write(signals:receive())
          assert(cat:close())
        end)
        pool:submit(function()
          pcall(ending.receive, ending)
          tidepool.sleep(0.1)
          kill "int"
        end)
        local _ <close> = ending
      ]]
      assert.same(
        { status = 0, out = "INT", err = "" },
        helpers.script(KILL .. source, interpreter)
      )
    end)
  end)
end

describe("tidepool.signals", function()
  it("is for the script alone, and for five names", function()
    local pool <close> = tidepool.new()
    helpers.contains(helpers.failure(pool:submit(tidepool.signals, "TERM")), "only the script")
    helpers.refuses('"USR2" (got SIGTERM)', tidepool.signals, "SIGTERM")
    helpers.refuses("(got no value)", tidepool.signals)
  end)
end)

describe("tidepool --grace", function()
  local function run(source, seconds)
    -- A forced exit joins no thread.
    local command = "TSAN_OPTIONS=$TSAN_OPTIONS:report_thread_leaks=0 %s --grace %s"
    return helpers.script(KILL .. source, command:format(helpers.host, seconds or 1000))
  end

  -- `accepted` ends only once the pools have begun to refuse the script.
  local WORK = [[
    local pool <close>, other = tidepool.single(), tidepool.single()
    local probe = tidepool.new()
    local ticking = probe:every(1000, print)
    local function accepted(word)
      ticking:wait()
      return other:submit(print, word):get()
    end
  ]]

  it("finishes accepted work while the script is blocked in C", function()
    local result = run(WORK .. [[
      pool:submit(accepted, "one")
      pool:submit(accepted, "two")
      local server = require("socket").bind("127.0.0.1", 0)
      kill "term"
      server:accept()
    ]])
    assert.same({ status = 143, out = "one\ntwo\n", err = "" }, result)
  end)

  it("refuses the script's new work, and does not cancel when that ends the script", function()
    local result = run(WORK .. [[
      pool:submit(accepted, "one")
      pool:after(0.05, accepted, "two")
      kill "int"
      ticking:wait()
      while true do probe:submit(type, 1):wait() end
    ]])
    assert.same({ status = 130, out = "one\ntwo\n", err = "" }, result)
  end)

  it("delivers a map's items that are in flight", function()
    local result = run(WORK .. [[
      local count = 0
      local function items()
        count = count + 1
        if count == 3 then kill "term" ticking:wait() end
        return count
      end
      for index in pool:imap(function() ticking:wait() end, items) do print(index) end
    ]])
    assert.same({ status = 143, out = "1\n2\n", err = "" }, result)
  end)

  it("cancels what is left when it is over, and yields to a second signal", function()
    local source = [[
      local pool, started = tidepool.new(), tidepool.channel()
      local ticking = pool:every(1000, print)
      pool:submit(function()
        local _ <close> = setmetatable({}, { __close = function(_, err) print(err.kind) end })
        started:send(true)
        tidepool.sleep(1000)
      end)
      started:receive()
      kill "term"
    ]]
    assert.same({ status = 143, out = "cancelled\n", err = "" }, run(source, 0.05))
    assert.same({ status = 130, out = "", err = "" }, run(source .. "ticking:wait() kill 'int'"))
  end)

  it("takes a number", function()
    local result = run("", "soon")
    assert.equal(2, result.status)
    helpers.contains(result.err, "--grace takes a number of seconds")
  end)
end)

describe("a channel's descriptor", function()
  local function is_readable(channel, timeout)
    local watched = { getfd = function() return channel:pollfd() end }
    return #require("socket").select({ watched }, nil, timeout or 0) == 1
  end

  it("is readable exactly while receive would not block", function()
    local channel = tidepool.channel()
    channel:send(1)
    channel:send(2)
    for _ = 1, 2 do
      assert.is_true(is_readable(channel))
      channel:receive()
    end
    assert.is_false(is_readable(channel))
    channel:close()
    assert.is_true(is_readable(channel))
  end)

  it("shows a waiting sender, and works with cqueues", function()
    local pool <close>, channel = tidepool.new(), tidepool.channel(0)
    local cqueues = require "cqueues"
    local loop, received = cqueues.new(), nil
    loop:wrap(function() received = cqueues.poll(channel):receive(0) end)
    pool:submit(function() channel:send "hello" end)
    assert(loop:loop(60))
    assert.equal("hello", received)
    assert.is_false(is_readable(channel))
  end)
end)

describe("tidepool.metrics", function()
  it("passes promtool whatever the pools are named", function()
    local source = [[
      local pools = {}
      for _, name in ipairs { 'a"b\\c\nd} 1', "", "caf\xe9", "café", "\r\27", "twin", "twin" } do
        pools[#pools + 1] = tidepool.new { name = name, on_error = type }
        pools[#pools]:submit(error):wait()
      end
      io.write(tidepool.metrics())
    ]]
    local folder <close> = helpers.folder()
    local text = helpers.script(source).out
    local check = helpers.shell(
      "PATH=$PATH:build/programs promtool check metrics < " .. helpers.write(folder "text", text)
    )
    assert.same({ status = 0, out = "", err = "" }, check)
    helpers.contains(text, 'tidepool_failed_total{pool="a\\"b\\\\c\\nd} 1"} 1\n')
    helpers.contains(text, 'tidepool_failed_total{pool="café"} 2\n')
    assert.equal(5, helpers.count(text, "\ntidepool_workers{"))
  end)

  it("agrees with the statistics, from a task too", function()
    local pool <close> = tidepool.new { name = "measured" }
    pool:map(tidepool.sleep, { 0.02, 0.02, 0.02 })
    local text = tidepool.single():submit(tidepool.metrics):get()
    local function value(series)
      return tonumber(text:match("\ntidepool_" .. series:gsub("%p", "%%%0") .. "} (%S+)"))
    end
    assert.equal(3, value 'completed_total{pool="measured"')
    assert.equal(0, value 'run_seconds_bucket{pool="measured",le="0.016777216"')
    assert.equal(3, value 'run_seconds_bucket{pool="measured",le="274.877906944"')
    assert.equal(3, value 'wait_seconds_count{pool="measured"')
    local sum = value 'run_seconds_sum{pool="measured"'
    assert.is_true(sum >= 0.06 and sum <= 3 * pool:stats().run.max + 1e-6)
  end)

  it("shows a pool that has ended until another takes its name", function()
    local old = tidepool.new { name = "replaced" }
    old:submit(type, 1)
    old:close()
    helpers.contains(tidepool.metrics(), 'completed_total{pool="replaced"} 1')
    local _ <close> = tidepool.new { name = "replaced" }
    helpers.contains(tidepool.metrics(), 'completed_total{pool="replaced"} 0')
  end)
end)
