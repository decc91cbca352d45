local helpers = require "spec.helpers"
local tidepool = require "tidepool"
local failure, contains = helpers.failure, helpers.contains

describe("a task's error", function()
  local pool
  setup(function() pool = tidepool.new() end)
  teardown(function() pool:close() end)

  it("shows the first fields of a table", function()
    for value, shown in pairs {
      [{ code = 404 }] = ": code = 404)",
      [{ "a\n", z = true, list = {} }] = ': 1 = "a\\n", list = table, z = true)',
      [{ g = 7, f = 6, e = 5, d = 4, c = 3, b = 2, a = 1 }] = ": a = 1, b = 2, c = 3, d = 4, e = 5, ...)",
      [{}] = ")",
    } do
      assert.equal(
        "(error object is a table value" .. shown,
        failure(pool:submit(error, value)).message
      )
    end
  end)

  it("has the methods of its text, and no other field", function()
    local err = failure(pool:submit(error, "status 503"))
    assert.same({ "503", 8, "STATUS 503" }, { err:match "%d+", err:find "5", (err:upper()) })
    assert.same({}, { err.index, err.name })
  end)

  it(
    "is reported when it comes from a future that someone else cancelled #needs_pool_in_task",
    function()
      local run = helpers.script [[
      local pool = tidepool.new()
      local input = pool:after(1000, print)
      pool:submit(function() input:get() end)
      input:cancel()
    ]]
      assert.equal(1, run.status)
      assert.matches(
        "unread failure: task '[^']*job.lua:3'.*a task that it waited for was cancelled",
        run.err
      )
    end
  )

  it("keeps its reason, and one clean line, whatever the task and the pool are named", function()
    local name = "two\nlines \27[31m\xFF" .. ("é"):rep(250)
    local named <close> = tidepool.new { name = name, timeout = 0.01 }
    local future = named:with({ name = name }):submit(tidepool.sleep, math.huge)
    local message = failure(future).message
    contains(message, [[task 'two\nlines \x1B[31m\xFFé]])
    contains(message, "é...' ran past its timeout of 0.01 s")
    named:shutdown()
    for _, text in ipairs { message, future, named, helpers.raised(named.submit, named, print) } do
      assert(utf8.len(tostring(text)) < 300 and not tostring(text):find "%c", tostring(text))
    end
  end)
end)

describe("a metamethod", function()
  it("trusts no first argument", function()
    local pool <close> = tidepool.new()
    local shared, future = tidepool.share { {} }, pool:submit(error)
    local objects =
      { shared, pool, future, tidepool.channel(), tidepool.inbox(), pool:with {}, failure(future) }
    objects[#objects + 1] = debug.getuservalue(shared, 1)
    local light = debug.upvalueid(function() return pool end, 1)
    for _, object in ipairs(objects) do
      for name, method in pairs(debug.getmetatable(object)) do
        for _, stranger in ipairs { {}, 1, io.stdout, light } do
          local accepted = type(method) == "function" and pcall(method, stranger, 1, 1)
          assert(not accepted or name == "__eq" or type(object) == "table", name)
        end
      end
    end
    helpers.raised(debug.getmetatable(future).__gc, shared)
    helpers.raised(debug.getmetatable(shared).__index, future, 1)
  end)
end)

describe("an error that has passed through other tasks", function()
  it("names the step of a chain that raised it", function()
    local pool <close> = tidepool.new()
    local step = pool:with({ name = "compile" }):submit(error, "bad input", 0)
    local err = helpers.failure(pool:when({ pool:when({ step }, print) }, print))
    assert.same({ "bad input (in task 'compile')", "bad input" }, { err.message, err.value })
  end)

  it("names the item of a map inside a task", function()
    local pool <close> = tidepool.new()
    local function check(item) return item ~= "b" or nil, "bad record" end
    local err =
      helpers.failure(pool:submit(function() tidepool.single():map(check, { "a", "b" }) end))
    assert.same({ "bad record (item 2)", "bad record" }, { err.message, err.value })
  end)
end)

describe("os.exit in a task", function()
  it("leaves its status in the error's value", function()
    local pool <close> = tidepool.new()
    for given, status in pairs { [3] = 3, [true] = 0, [false] = 1 } do
      assert.equal(status, helpers.failure(pool:submit(pcall, os.exit, given)).value)
    end
  end)
end)
