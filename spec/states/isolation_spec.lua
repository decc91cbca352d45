local helpers = require "spec.helpers"

-- The first task of a pool that reuses its states runs in one that no image has touched.
local PROPERTY = [[
  local tamper, modules = require "tamper", {}
  for _, name in ipairs(arg) do modules[name] = require(name) end
  local function step(seed)
    if seed > 0 then return tamper.strike(modules, seed) end
    return tamper.describe(modules)
  end
  local oracle, pool = tidepool.single { reuse_state = true }, tidepool.single()
  local expected, seeds, spoiled = oracle:submit(step, 0):get(), {}, 0
  for seed = 1, os.getenv "SEEDS" do table.move({ seed, 0 }, 1, 2, #seeds + 1, seeds) end
  local function check(index, ok, seen)
    assert(seeds[index] > 0 or ok and seen == expected, "seed " .. index // 2 .. " left a trace")
    spoiled = spoiled + (ok and seen == true and 1 or 0)
  end
  for index, seed in ipairs(seeds) do check(index, pool:submit(step, seed):result()) end
  for index, ok, seen in pool:imap(step, seeds) do check(index, ok, seen) end
  oracle:submit(step, 1):get()
  local ok, seen = oracle:submit(step, 0):result()
  assert(spoiled >= #seeds // 2 and not (ok and seen == expected), "nothing was changed")
  print(pool:stats().state_source)
]]

local function holds_for(modules, seeds)
  -- luaevent never frees its event base.
  local leaks = "LSAN_OPTIONS=suppressions=spec/fixtures/leaks.txt:print_suppressions=0"
  local settings = ("SEEDS=%d %s %s"):format(seeds, leaks, helpers.with_fixtures)
  local run = helpers.script(PROPERTY, settings .. helpers.host, modules)
  assert.same({ 0, "" }, { run.status, run.err })
  return run.out
end

describe("whatever a task changes, the next finds as in a new state:", function()
  for _, modules in ipairs {
    "cjson re pl.stringx lfs",
    "cjson.safe lpeg dkjson pl.List",
    "socket socket.http mime",
  } do
    it(
      modules .. ", from an image",
      function() assert.equal(helpers.is_reference and "new\n" or "image\n", holds_for(modules, 20)) end
    )
  end

  it(
    "modules from an image beside others",
    function() holds_for("cjson lxp pl.List luv re", 10) end
  )

  -- With those above, every C module that Debian 12 has for Lua 5.4.
  for _, modules in ipairs {
    "cqueues luaevent",
    "bit zlib lyaml lxp system term",
    "rex_gnu rex_onig rex_pcre2 rex_posix rex_tre",
    "openssl.digest ssl cyrussasl lualdap lunbound",
    "luasql.sqlite3 luasql.mysql luasql.postgres luasql.odbc",
    "dbd.sqlite3 dbd.mysql dbd.postgresql",
    "geoip geoip.country geoip.city C-readline socket.unix socket.serial",
  } do
    it(modules, function() holds_for(modules, 5) end)
  end
end)
