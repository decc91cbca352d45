local helpers = require "spec.helpers"
local probe = require "probe"
local tidepool = require "tidepool"

local function on_collection(handler) return setmetatable({}, { __gc = handler }) end

describe("the end of a task's state", function()
  local pool
  before_each(function() pool = tidepool.single() end)
  after_each(function() pool:close() end)

  it("runs every finalizer before the future resolves #needs_one_process", function()
    local log, before = tidepool.channel(), select(3, probe.counts())
    pool
      :submit(function()
        _G.kept =
          { probe.finalized_table(), setmetatable({}, { __gc = function() log:send "lua" end }) }
      end)
      :get()
    assert.same({ { "lua" }, before + 1 }, { helpers.drain(log), select(3, probe.counts()) })
  end)

  it("closes the files that a task leaves open", function()
    local folder <close> = helpers.folder()
    pool:submit(function(path) io.open(path, "w"):write "buffered" end, folder "file"):get()
    assert.equal("buffered", helpers.read(folder "file"))
  end)

  it("lets go of a handle that a last finalizer made #needs_pool_in_task", function()
    local inner = pool
      :submit(function(out)
        _G.kept = setmetatable({}, {
          __gc = function() out:send(tidepool.new { name = "posthumous" }:submit(math.abs, -1)) end,
        })
        return out
      end, tidepool.channel())
      :get()
    assert.equal(1, inner:receive():get())
    helpers.eventually(function() return #helpers.threads "posthumous" == 0 end)
  end)

  it("closes the files that a last finalizer opened", function()
    local folder <close> = helpers.folder()
    pool
      :submit(function(path)
        _G.kept = on_collection(function() io.open(path, "w"):write "late" end)
      end, folder "file")
      :get()
    assert.equal("late", helpers.read(folder "file"))
  end)

  it("gives an error to an older finalizer that reads a shared table", function()
    local log = tidepool.channel()
    pool
      :submit(function()
        local part
        _G.kept = on_collection(function()
          log:send(select(2, pcall(function() return part[1] end)))
        end)
        part = tidepool.share({ { "inner" } })[1]
      end)
      :get()
    helpers.contains(log:receive(0), "this shared table has been collected")
  end)

  -- Lua frees an object without its finalizer when the C stack has no room for the call.
  it("lets go of handles whose finalizers Lua skipped #needs_one_process", function()
    pool
      :submit(function()
        local function descend()
          if not pcall(descend) then
            _G.kept = nil
            collectgarbage()
            collectgarbage()
          end
        end
        _G.kept = { tidepool.new { name = "skipped", min_workers = 1 } }
        _G.kept[1]:prestart()
        descend()
        for _ = 1, 1000 do
          _G.kept = { ("\255"):rep(math.random(100)), tidepool.channel() }
        end
      end)
      :get()
    helpers.eventually(function() return #helpers.threads "skipped" == 0 end)
  end)
end)
