local helpers = require "spec.helpers"

describe("a generated program", function()
  it("gives in each task, on threads and processes, what the call gives in plain Lua", function()
    local last_seed = os.getenv "ORACLE_SEEDS" or helpers.is_sanitized and 4 or 30
    local command = "%s spec/fixtures/oracle.lua %s 1 %d"
    local run =
      helpers.shell(command:format(helpers.host, helpers.quote(helpers.stock_lua), last_seed))
    assert.equal(0, run.status, run.err)
    assert.matches("^0 of %d%d%d+ tasks differ, and %d+ were refused", run.out)
  end)
end)
