local helpers = require "spec.helpers"

for name, interpreter in pairs(helpers.interpreters) do
  local function check(source, out, ...)
    local run = helpers.script(source, helpers.with_fixtures .. interpreter)
    assert.same({ 0, out }, { run.status, run.out })
    assert.equal(select("#", ...), helpers.count(run.err, "\n"), run.err)
    for _, warning in ipairs { ... } do
      assert.matches(warning, run.err)
    end
  end

  describe("a global of the script, in " .. name .. ",", function()
    it(
      "is nil in a task, with one warning that names it and the remedy",
      function()
        check(
          [[DRY_RUN = true
        for _ = 1, 2 do print(tidepool.new():submit(function() return DRY_RUN or unknown end):get()) end]],
          "nil\nnil\n",
          "global 'DRY_RUN'.*local.*init"
        )
      end
    )

    it("is warned of when nobody reads the task, and when a map's helper reads it", function()
      check([[ONE = 1 tidepool.new():submit(function() return ONE end)]], "", "'ONE'")
      check(
        [[TWO = 2 local function two() return _G.TWO end tidepool.new():map(two, { 1, 2 })]],
        "",
        "'TWO'"
      )
    end)

    it(
      "draws no warning when init sets it, or the task does not read it",
      function()
        check(
          [[DRY_RUN, OTHER = true, 1
        local pool = tidepool.new { init = function() DRY_RUN = true end }
        print(pool:submit(function() return DRY_RUN or OTHER, getmetatable(_G) end):get())]],
          "true\tnil\n"
        )
      end
    )
  end)

  describe("a change to a module, in " .. name .. ",", function()
    it(
      "stays behind, with one warning that names the field and init",
      function()
        check(
          [[local http, pool = require "socket.http", tidepool.new()
        http.TIMEOUT = 0.2
        for _ = 1, 2 do print(pool:submit(function() return http.TIMEOUT end):get()) end]],
          "60\n60\n",
          "'TIMEOUT' of module 'socket.http' is 0.2 in the script, but 60.*init"
        )
      end
    )

    for change, field in pairs {
      ["shapes.settings.unit = 'inch'"] = "'settings.unit'",
      ["shapes.PROXY = 'there'"] = "'PROXY'",
      ["function shapes.square() end"] = "'square'",
    } do
      it("is warned of for " .. change .. ", also after the first task", function()
        local source = [[local shapes, pool = require "shapes", tidepool.new()
          local function use() return require("shapes").unit() end
          pool:submit(use):get() %s print(pool:submit(use):get())]]
        check(source:format(change), "cm\n", field)
      end)
    end

    it(
      "draws no warning when init makes it, or when nothing has changed",
      function()
        check(
          [[local http, json, List = require "socket.http", require "cjson", require "pl.List"
        local function task() return http.TIMEOUT, json.encode(List { 1 }) end
        print(tidepool.new():submit(task):get())
        print(tidepool.new({ init = function() http.TIMEOUT = 5 end }):submit(task):get())
        http.TIMEOUT = 7
        print(tidepool.new({ init = function() http.TIMEOUT = 7 end }):submit(task):get())]],
          "60\t[1]\n5\t[1]\n7\t[1]\n"
        )
      end
    )
  end)
end

describe("a field that a task's later module changes too", function()
  it("draws no warning", function()
    local run = helpers.script [[
      package.preload.app = load "return { level = 'info' }"
      package.preload.auth = load "require('app').level = 'debug' return {}"
      local app, auth = require "app", require "auth"
      local pool <close> = tidepool.new()
      for _ = 1, 3 do print(pool:submit(function() return auth and app.level end):get()) end]]
    assert.same({ status = 0, out = ("debug\n"):rep(3), err = "" }, run)
  end)
end)
