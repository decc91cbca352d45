local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure, contains = helpers.failure, helpers.contains

describe("a sandbox", function()
  local pool
  setup(function()
    pool = tidepool.new {
      sandbox = true,
      isolation = os.getenv "ISOLATION" or "state",
      init = function()
        require "dkjson"
        local io, setmetatable = io, setmetatable
        _G.lent = { open = function(...) return io.open(...) end, setmetatable = setmetatable }
      end,
    }
  end)
  teardown(function() pool:close() end)

  local function run(source, ...) return pool:submit(load(source), ...) end

  it("leaves ordinary Lua, and what init loaded", function()
    assert.same({ "[1]", 2, "number", "1" }, {
      run [[return require("dkjson").encode { 1 }, load "return 2"(), type(os.time()), ("%d"):format(1)]]:get(),
    })
    assert.is_number(pool:submit(function() return tidepool.now() end):get())
  end)

  it("has no files, processes, environment, debug or package", function()
    assert.same(
      {},
      run [[
      return { io, debug, package, dofile, loadfile, os.execute, os.getenv, os.remove, os.rename,
        os.tmpname, os.exit, os.setlocale }
    ]]:get()
    )
    for _, module in ipairs { "io", "debug", "package", "lfs", "pl.List" } do
      contains(failure(run("require(...)", module)), "not in this sandbox")
    end
    contains(failure(run "lent.open '/dev/null'"), "nil value")
  end)

  it(
    "does not blame the script for a global that it withholds",
    function() assert.is_nil(failure(run "io.open 'x'").message:find "local") end
  )

  it("loads no binary chunk, and sets no finalizer", function()
    contains(select(2, run "return load(string.dump(function() end), 'x', 'bt')":get()), "binary")
    contains(failure(run "setmetatable({}, { __gc = type })"), "__gc is not allowed")
    contains(failure(run "lent.setmetatable({}, { __gc = type })"), "__gc is not allowed")
    assert.same({ "string", "string" }, {
      run(
        [[
      local channel, shared = ...
      return type(getmetatable(channel)), type(getmetatable(shared))
    ]],
        tidepool.channel(),
        tidepool.share {}
      ):get(),
    })
  end)

  it("makes no pools, traces or descriptors", function()
    for _, call in ipairs { "new()", "cached()", "trace 'file'", "inbox():pollfd()" } do
      contains(failure(run("require('tidepool')." .. call)), "not allowed in a sandbox")
    end
  end)

  it("lets nothing in by way of upvalues", function()
    for _, value in ipairs {
      io,
      io.open,
      io.stdout,
      os.execute,
      debug.sethook,
      dofile,
      package,
      require "lfs",
    } do
      assert.equal("transfer", failure(pool:submit(function() return value ~= nil end)).kind)
    end
    local load, binary = load, string.dump(load "")
    assert.is_nil(pool:submit(function() return (load(binary)) end):get())
  end)

  it("lets no pool or future in, also not through a channel", function()
    local channel = tidepool.channel()
    for _, handle in ipairs { pool, run "", pool:with {} } do
      assert.equal("transfer", helpers.raised(run, "", handle).kind)
      channel:send(handle)
      assert.equal("transfer", failure(run("(...):receive()", channel)).kind)
    end
  end)

  it("lets only plain data, channels and shared tables out", function()
    local data, channel, shared = run [[
      local tidepool = require "tidepool"
      return { 1, { x = "y" } }, tidepool.channel(), tidepool.share { 7 }
    ]]:get()
    assert.same({ { 1, { x = "y" } }, 0, 7 }, { data, #channel, shared[1] })
    for _, value in ipairs {
      "function() end",
      "print",
      "_G",
      "setmetatable({}, {})",
      "require 'dkjson'",
    } do
      contains(failure(run("return " .. value)), "only plain data")
      contains(failure(run("(...):send(" .. value .. ")", channel)), "only plain data")
      assert.is_nil(failure(run("error(" .. value .. ")")).value)
    end
  end)
end)
