local helpers = require "spec.helpers"
local tidepool = require "tidepool"

describe("rate", function()
  -- A start is noted a little after it happens, so only the time since the first submit is sure.
  local function check_spacing(began, times, interval)
    table.sort(times)
    for index, time in ipairs(times) do
      assert.is_true(time - began >= (index - 1) * interval)
    end
  end

  it("spaces every start, of retries too, and saves none up in a pause", function()
    local pool <close> = tidepool.new { rate = 200, max_workers = 4, retries = 1 }
    local starts = tidepool.channel()
    for _ = 1, 2 do
      local began = tidepool.now()
      for _ in pool:imap(function() error(starts:send(tidepool.now())) end, helpers.range(10)) do
      end
      assert.equal(20, #starts)
      check_spacing(began, helpers.drain(starts), 0.005)
      tidepool.sleep(0.05)
    end
  end)

  it("saves none up behind busy workers", function()
    local pool <close> = tidepool.single { rate = 40 }
    local gate <close>, futures = helpers.gate(), {}
    pool:submit(gate.pass)
    for i = 1, 4 do
      futures[i] = pool:submit(tidepool.now)
    end
    tidepool.sleep(0.15)
    local began = tidepool.now()
    gate.open()
    check_spacing(began, tidepool.all(futures), 0.025)
  end)

  it("holds no worker, keeps priorities, and follows configure", function()
    local pool <close> = tidepool.single { rate = 0.001 }
    local log = tidepool.channel()
    pool:submit(type, 1):get()
    pool:submit(function() log:send "low" end)
    pool:with({ priority = 1 }):submit(function() log:send "high" end)
    helpers.has_counts(pool, { active = 0, queued = 2 })
    assert.equal(0.001, pool:options().rate)
    pool:configure { rate = math.huge }
    pool:wait_idle()
    assert.same({ "high", "low" }, helpers.drain(log))
    pool:configure { rate = 0.001 }
    local future = pool:submit(type, 1)
    assert.equal("queued", future:status())
    assert.equal(1, pool:shutdown_now())
  end)

  it("binds subtasks that run in place, and callers of a full pool #needs_pool_in_task", function()
    local pool <close> = tidepool.single { rate = 200, queue_limit = 1, on_full = "caller" }
    local began = tidepool.now()
    local times = pool:submit(function()
      local all = pool:map(tidepool.now, { 1, 2, 3 })
      all[4] = pool:submit(tidepool.now):get()
      return all
    end)
    check_spacing(began + 0.005, times:get(60), 0.005)
    local futures = {}
    began = tidepool.now()
    for i = 1, 6 do
      futures[i] = pool:submit(tidepool.now)
    end
    check_spacing(began, tidepool.all(futures), 0.005)
  end)

  it("must be more than 0", function()
    helpers.refuses("option 'rate' must be", tidepool.new, { rate = 0 })
    helpers.refuses("option 'rate' must be", tidepool.new, { rate = 0 / 0 })
  end)
end)
