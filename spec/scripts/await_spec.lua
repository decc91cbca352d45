local helpers = require "spec.helpers"

-- Each gives `start`, which makes a coroutine of its loop, and `run`.
local LOOPS = {
  cqueues = [[
    local controller = require("cqueues").new()
    local function start(fn) controller:wrap(fn) end
    local function run() assert(controller:loop()) end
  ]],
  copas = [[
    package.path = package.path .. ";/usr/share/lua/5.2/?.lua" -- Debian has it only there
    local copas, running = require "copas", 0
    require "luv"
    local function start(fn)
      running = running + 1
      copas.addthread(function() fn() running = running - 1 end)
    end
    local function run() while running > 0 do copas.step() end end
  ]],
  luv = [[
    local function start(fn) coroutine.wrap(fn)() end
    local run = require("luv").run
  ]],
}

for name, prelude in pairs(LOOPS) do
  describe("tidepool.await, under " .. name .. ",", function()
    local function output(source)
      local run = helpers.script(prelude .. "local pool <close> = tidepool.new() " .. source)
      assert.same({ 0, "" }, { run.status, run.err })
      return run.out
    end

    it("suspends only its coroutine, and gives results and errors", function()
      local source = [[
        local gate = tidepool.channel()
        start(function()
          print(tidepool.await(pool:submit(function() return gate:receive(), 2 end)))
          print(select(2, pcall(tidepool.await, pool:after(0.001, error, "bad", 0))).message)
        end)
        start(function() gate:send(1) end)
        run()
      ]]
      assert.equal("1\t2\nbad\n", output(source))
    end)

    it("ends at its timeout, and leaves nothing that keeps the loop running", function()
      local source = [[
        local future, channel = pool:after(1000, print), tidepool.channel()
        start(function()
          print(select(2, pcall(tidepool.await, future, 0.01)).kind, tidepool.await(channel, 0.01))
        end)
        run()
        future:cancel()
      ]]
      assert.equal("pending\tnil\ttimeout\n", output(source))
    end)

    it("gives each of a channel's values to one waiter, and its end to all", function()
      local source = [[
        local channel, sum, ended = tidepool.channel(), 0, 0
        for _ = 1, 20 do
          start(function()
            for value in function() return tidepool.await(channel) end do sum = sum + value end
            ended = ended + 1
          end)
        end
      ]]
      assert.equal(
        "5050\t20\n",
        output(source .. [[
        pool:submit(function()
          local out <close> = channel
          for i = 1, 100 do out:send(i) end
        end)
        run()
        print(sum, ended)
      ]])
      )
    end)

    it("raises in a generator, which would otherwise end early", function()
      local source = [[
        local future = pool:after(1000, print)
        start(function()
          print(pcall(function()
            for _ in coroutine.wrap(function() coroutine.yield(tidepool.await(future)) end) do end
          end))
        end)
        run()
        future:cancel()
      ]]
      assert.matches("^false.*a coroutine that its event loop does not run", output(source))
    end)

    it("forgets those that have timed out behind one that waits", function()
      local source = [[
        local channel, left = tidepool.channel(), setmetatable({}, { __mode = "k" })
        start(function() tidepool.await(channel) end)
        start(function()
          for _ = 1, 20 do
            local done = tidepool.channel()
            start(function()
              left[coroutine.running()] = true
              done:send(select(2, tidepool.await(channel, 0.001)))
            end)
            tidepool.await(done)
          end
          tidepool.await(pool:after(0.001, type, 1))
          collectgarbage() collectgarbage()
          local count = 0
          for _ in pairs(left) do count = count + 1 end
          print(count < 3)
          channel:close()
        end)
        run()
      ]]
      assert.equal("true\n", output(source))
    end)

    it("lets ten thousand wait on one descriptor", function()
      local source = [[
        local function descriptors() return select(2, io.popen("ls /proc/$PPID/fd"):read("a"):gsub("\n", "")) end
        local before, gate, sum = descriptors(), tidepool.channel(), 0
        local opened = pool:submit(function() return gate:receive() end)
        for i = 1, 10000 do
          start(function()
            local value = tidepool.await(pool:when({ opened }, math.max, i))
            sum = sum + value
          end)
        end
        start(function()
          tidepool.await(pool:after(0.001, type, 1))
          print(descriptors() - before < 20)
          gate:send(0)
        end)
        run()
        print(sum)
      ]]
      assert.equal("true\n50005000\n", output(source))
    end)
  end)
end

describe("a task under luv", function()
  it("does not go on after uv.run, if it was stopped in a callback", function()
    local run = helpers.script [[
      local pool <close>, inside = tidepool.new(), tidepool.channel()
      local future = pool:submit(function()
        local uv = require "luv"
        uv.new_timer():start(0, 0, function() inside:send(true) tidepool.sleep(1000) end)
        uv.run()
        print "went on"
      end)
      inside:receive()
      future:cancel()]]
    assert.same({ status = 0, out = "", err = "" }, run)
  end)

  -- libuv closes descriptors by a bare system call, which ThreadSanitizer takes for a race.
  it("may end while a handle is closing #plain", function()
    local run = helpers.script [[
      local pool <close> = tidepool.new()
      pool:map(function() for _ = 1, 5 do require("luv").new_timer():close() end end, tidepool.range(1, 200))]]
    assert.same({ status = 0, out = "", err = "" }, run)
  end)
end)

describe("tidepool.await", function()
  it("is get or receive where there is no loop, and cqueues.poll names it", function()
    local run = helpers.script [[
      local pool <close>, channel = tidepool.new(), tidepool.channel()
      channel:send "value"
      print(tidepool.await(pool:submit(math.abs, -1)), coroutine.wrap(tidepool.await)(channel))
      print(select(2, pcall(tidepool.await, {})))
      local cqueues = require "cqueues"
      local future = pool:after(1000, print)
      print(select(2, cqueues.new():wrap(function() cqueues.poll(future) end):loop()))
      future:cancel()
    ]]
    assert.matches(
      "^1\tvalue\n.*takes a future or a channel %(got table%)\n.*use tidepool.await",
      run.out
    )
  end)
end)
