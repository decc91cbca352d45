local helpers = require "spec.helpers"
local tidepool = require "tidepool"

describe("tidepool.defaults #needs_own_executor", function()
  after_each(function() tidepool.defaults {} end)

  it("applies to later pools of this state, and gives the former ones", function()
    local earlier <close> = tidepool.new()
    assert.same({}, tidepool.defaults { isolation = "none", retries = 2 })
    local options = tidepool.fixed(2, { retries = 1 }):options()
    assert.same({ "none", 1 }, { options.isolation, options.retries })
    assert.equal(
      "state",
      earlier:submit(function() return tidepool.new():options().isolation end):get()
    )
    local has_seccomp, sandbox = pcall(tidepool.new, { sandbox = true })
    assert.matches("process", has_seccomp and sandbox:options().isolation or sandbox.message)
    assert.same({ isolation = "none", retries = 2 }, tidepool.defaults {})
    assert.equal("state", tidepool.new():options().isolation)
  end)

  it("gives way to a pool's own size, and keeps nothing of a bad call", function()
    tidepool.defaults { min_workers = 3, max_workers = 4 }
    assert.equal(1, tidepool.single():options().min_workers)
    assert.equal(9, tidepool.new({ min_workers = 9 }):options().max_workers)
    helpers.refuses(
      "unknown option 'retrys' for tidepool.defaults",
      tidepool.defaults,
      { retrys = 1 }
    )
    assert.equal(3, tidepool.defaults().min_workers)
  end)
end)
