local helpers = require "spec.helpers"
local tidepool = require "tidepool"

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
    local check = helpers.shell("promtool check metrics < " .. helpers.write(folder "text", text))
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
