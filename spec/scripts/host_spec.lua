local helpers = require "spec.helpers"
local contains, quote = helpers.contains, helpers.quote

local function host(arguments) return helpers.shell(helpers.host .. " " .. arguments) end

describe("the tidepool command", function()
  it("passes arguments as lua does", function()
    local source = "print(#arg, arg[0]:match '[^/]*$', arg[-1], arg[1], ...)"
    assert.equal(
      "2\tjob.lua\t--\t-v\t-v\tb c\n",
      helpers.script(source, helpers.host .. " --", "-v 'b c'").out
    )
  end)

  it("runs -e and -l in order, and - from stdin", function()
    assert.equal(
      "1\ntable\ttable\n",
      host("-e 'print(1)' -l dkjson -l j=lpeg -e 'print(type(dkjson), type(j))'").out
    )
    assert.equal("x\n", helpers.shell("echo 'print(...)' | " .. helpers.host .. " - x").out)
  end)

  it("finds modules by LUA_PATH, in the script and in tasks", function()
    local source =
      [[print(tidepool.new():submit(function() return require("shapes").unit() end):get())]]
    assert.equal(
      "cm\n",
      helpers.script(source, "LUA_PATH='spec/fixtures/?.lua' " .. helpers.host).out
    )
  end)

  it("runs LUA_INIT first, as text or as a file, unless -E is given", function()
    local folder <close> = helpers.folder()
    local file = "@" .. helpers.write(folder "init.lua", "print 'file'")
    for environment, out in pairs {
      ["LUA_INIT='print(arg[1])'"] = "-e\n1\n",
      [("LUA_INIT='print(0)' LUA_INIT_5_%s=%s"):format(_VERSION:sub(-1), file)] = "file\n1\n",
    } do
      assert.equal(
        out,
        helpers.shell(("%s %s -e 'print(1)'"):format(environment, helpers.host)).out
      )
    end
    local source =
      "print(tidepool.new():submit(function() return package.path:find 'mine' end):get())"
    assert.equal(
      "nil\n",
      helpers.script(source, "LUA_INIT='error()' LUA_PATH=mine " .. helpers.host .. " -E").out
    )
    contains(helpers.shell("LUA_INIT='x =' " .. helpers.host .. " -e ''").err, "LUA_INIT:1:")
  end)

  it("turns warnings on with -W, in tasks too", function()
    local run = helpers.script(
      "warn 'a' tidepool.new():submit(warn, 'b')",
      helpers.host .. " -e \"warn 'no'\" -W"
    )
    assert.equal("Lua warning: a\nLua warning: b\n", run.err)
  end)

  it("says so when its signal thread cannot start #plain", function()
    local run = helpers.script("print 'ran'", "ulimit -v 20000; " .. helpers.host)
    assert.same({ 1, "" }, { run.status, run.out })
    contains(run.err, "cannot start the thread that handles signals")
  end)

  it("shows its version and its help", function()
    assert.matches("^tidepool %d+%.%d+%.%d+ %(" .. _VERSION, host("-v").out)
    local help = host "--help"
    assert.equal(0, help.status)
    for option in help.out:gmatch "\n  (%-[%-%a]*)" do
      contains(helpers.read "docs/tidepool.1", (option:gsub("%-", "\\-")))
    end
  end)

  it("exits 2 on bad usage", function()
    for arguments, cause in pairs {
      [""] = "no script",
      ["--nope x"] = "nope",
      ["-e"] = "requires an argument",
    } do
      local run = host(arguments)
      assert.equal(2, run.status)
      assert.matches(cause .. ".*usage:", run.err)
    end
  end)

  it("exits 1, naming the cause, on a missing script, a syntax error or an error", function()
    for arguments, cause in pairs {
      ["nowhere.lua"] = "cannot open nowhere.lua",
      ["-e 'x ='"] = "(command line):1: unexpected symbol",
      ["-l nowhere"] = "module 'nowhere' not found",
      ["-e 'error {}'"] = "error object is a table",
      ["--trace /nowhere/file -e ''"] = "cannot write a trace to /nowhere/file",
    } do
      local run = host(arguments)
      assert.equal(1, run.status)
      contains(run.err, cause)
    end
  end)

  it("shows the task's frames and the script's for a failure that is let through", function()
    local run =
      helpers.script "local future = tidepool.new():submit(function()\nerror 'x' end)\nfuture:get()"
    assert.matches("job.lua:2: x\ntask's stack traceback:.*job.lua:2.*script's.*job.lua:3", run.err)
  end)

  it(
    "names the item at which a map failed",
    function() contains(helpers.script("tidepool.new():map(math.abs, { 1, 'x' })").err, "(item 2)") end
  )

  it("warns when the script waits for what no task can bring", function()
    local folder <close> = helpers.folder()
    local run = helpers.script(
      "tidepool.new():submit(type, 1) tidepool.channel():receive()",
      nil,
      ("2>%s & until grep -s wait %s; do sleep 0.1; done; kill $!"):format(
        folder "err",
        folder "err"
      )
    )
    contains(run.out, "the script is in a wait that no task can end")
  end)

  it("finishes accepted work at os.exit(0), and cancels it at any other status", function()
    local source = "tidepool.new():after(%d / 20, print, 'ran') os.exit(%d)"
    assert.same({ status = 0, out = "ran\n", err = "" }, helpers.script(source:format(1, 0)))
    local run = helpers.script(source:format(9999, 7))
    assert.same({ 7, "" }, { run.status, run.out })
    contains(run.err, "cancelled 1 unfinished")
  end)

  it("prints a table for each pool with --stats, ended ones too", function()
    local run = helpers.script(
      [[
      do local pool <close> = tidepool.new { name = "first" } pool:map(type, { 1, 2, 3 }) end
      collectgarbage()
      tidepool.new { name = "second" }
    ]],
      helpers.host .. " --stats"
    )
    assert.matches(
      "pool 'first'\n  submitted +3\n  completed +3.*run +p50.*pool 'second'\n  submitted +0",
      run.err
    )
  end)

  it(
    "runs scripts and modules with a BOM, #!, CRLF, and spaces and accents in their path",
    function()
      local folder <close> = helpers.folder()
      local place = folder "mes tâches"
      os.execute("mkdir " .. quote(place))
      local function save(name, text)
        return helpers.write(
          place .. "/" .. name,
          "\xEF\xBB\xBF#!/usr/bin/env tidepool\r\n\r\n" .. text:gsub("\n", "\r\n")
        )
      end
      save("café.lua", "return { word = 'é' }\n")
      local path = save(
        "tâche 1.lua",
        [[
      package.path = arg[0]:gsub("[^/]*$", "?.lua", 1)
      local module, pool = require "café", require("tidepool").new()
      print(select(2, pool:submit(function() error(module.word) end):result()).message:match "[^/]*$")
    ]]
      )
      assert.same({ status = 0, out = "tâche 1.lua:5: é\n", err = "" }, host(quote(path)))
    end
  )

  it("runs a script by its #! line", function()
    local folder <close> = helpers.folder()
    helpers.write(folder "job", "#!/usr/bin/env tidepool\nprint(require('tidepool') ~= nil, ...)")
    local command = 'chmod +x %s && PATH="$PWD/%s/bin:$PATH" %s a'
    assert.equal(
      "true\ta\n",
      helpers.shell(command:format(folder "job", helpers.build, folder "job")).out
    )
  end)
end)
