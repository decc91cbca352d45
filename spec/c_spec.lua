local helpers = require "spec.helpers"

local function run(program, test)
  local folder <close> = helpers.folder()
  local effort = helpers.is_sanitized and "STRIDE=11 SEEDS=30 ARENA_SEEDS=4" or ""
  return helpers.shell(("SCRATCH=%s %s %s %s"):format(folder.path, effort, program, test or ""))
end

local PROGRAMS = "functions misuse embedding values handles processes schedules faults parts"

for name in PROGRAMS:gmatch "%S+" do
  describe("C: " .. name, function()
    local program = ("%s/spec/c/%s"):format(helpers.build, name)
    local listing = run(program)
    assert(listing.status == 0 and listing.out ~= "", "`make specs` builds " .. program)
    for test in listing.out:gmatch "%S+" do
      it(test:gsub("_", " ") .. "", function()
        local result = run(program, test)
        assert.equal(0, result.status, result.err:match "[^\r]*$")
      end)
    end
  end)
end

describe("the schedule test #plain", function()
  for mutant, invariant in pairs {
    grows_eagerly = "grew_needlessly",
    trusts_idle_count = "waits_needlessly",
    drops_a_wake_up = "sleeps_on_a_task",
  } do
    it("catches a pool that " .. mutant:gsub("_", " "), function()
      local result =
        run(helpers.build .. "/spec/mutants/" .. mutant, "keeps_its_invariants_under_seeded_delays")
      assert.equal(1, result.status)
      helpers.contains(result.err, invariant)
    end)
  end
end)

describe("a 300 MB address space #plain", function()
  it("is enough for 5,000 blocking tasks on a pool with no cap", function()
    local result = helpers.script(
      [[
      local pool <close>, gate, futures = tidepool.new { max_workers = math.huge }, tidepool.channel(), {}
      for i = 1, 5000 do futures[i] = pool:submit(function() return gate:receive() or i end) end
      gate:close()
      local workers = pool:stats().peak_workers -- far fewer fit if malloc reserves heaps for them
      print(tidepool.all(futures)[5000], workers > 95 and workers < 150)
    ]],
      "ulimit -v 300000; " .. helpers.host
    )
    assert.same({ status = 0, out = "5000\ttrue\n", err = "" }, result)
  end)
end)

describe("the build #plain", function()
  local function compile_against(release)
    local folder <close> = helpers.folder()
    local header = "#include_next <lauxlib.h>\n#undef LUA_VERSION_RELEASE_NUM\n"
    helpers.write(folder "lauxlib.h", header .. "#define LUA_VERSION_RELEASE_NUM " .. release)
    local command = "cc -E -I%s $(pkg-config --cflags %s) src/value/lua_versions.h"
    return helpers.shell(command:format(folder.path, os.getenv "TIDEPOOL_LUA_PC" or "lua5.4"))
  end

  it("refuses a Lua before 5.4.4, with the reason", function()
    assert.equal(0, compile_against(50404).status)
    local result = compile_against(50403)
    assert.equal(1, result.status)
    helpers.contains(result.err, "needs Lua 5.4.4 or later: before that, a finalizer")
  end)
end)
