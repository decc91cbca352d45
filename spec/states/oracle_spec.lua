local helpers = require "spec.helpers"

describe("a generated program", function()
  it("sees in early and late tasks, on threads and processes, what it sees in plain Lua", function()
    local last_seed = os.getenv "ORACLE_SEEDS" or helpers.is_sanitized and 4 or 16
    local command = "%s spec/fixtures/oracle.lua %s 1 %d"
    local run = helpers.shell(command:format(helpers.host, helpers.lua, last_seed))
    assert.equal(0, run.status, run.err)
    assert.matches("^0 of %d%d%d+ tasks differ\n$", run.out)
  end)
end)
