local helpers = require "spec.helpers"
local tidepool = require "tidepool"

-- Gives a script `kill(name)`, which returns once the signal is on its way.
local KILL = [[
  local function kill(name) require("probe").signal(({ hup = 1, int = 2, usr1 = 10, usr2 = 12, term = 15 })[name]) end
]]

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

    it(
      "keeps a task waiting past the script's end, and spares its commands #needs_one_process",
      function()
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
      end
    )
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

describe("tidepool --grace #needs_pool_in_task", function()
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
