local assert = require "luassert"
local tidepool = require "tidepool"

local helpers = {}

helpers.build = os.getenv "TIDEPOOL_BUILD" or "build"
helpers.is_reference = helpers.build:find "reference" ~= nil
helpers.is_sanitized = helpers.is_reference or helpers.build:find "san$" ~= nil
helpers.is_run_by_command = helpers.is_sanitized or helpers.build:find "coverage$" ~= nil

-- With ISOLATION=process, every pool that does not say otherwise has worker processes.
local isolation = os.getenv "ISOLATION"
local PRELUDE = 'local tidepool = require "tidepool" '
  .. (isolation and ("tidepool.defaults { isolation = %q } "):format(isolation) or "")
tidepool.defaults { isolation = isolation }

-- Only a broken spec ever waits this long.
local PATIENCE = tonumber(os.getenv "PATIENCE") or 60

-- Tasks that call `pass` stay there until the gate opens.
function helpers.gate()
  local arrivals, opened = tidepool.channel(), tidepool.channel()
  local gate = {}
  function gate.pass(...)
    arrivals:send(true)
    opened:receive()
    return ...
  end
  function gate.await_arrivals(count)
    for _ = 1, count do
      assert(arrivals:receive(PATIENCE))
    end
  end
  function gate.let_one_through() opened:send(true) end
  function gate.open() opened:close() end
  return setmetatable(gate, { __close = gate.open })
end

-- For what nothing announces, such as a worker's retirement.
function helpers.eventually(condition)
  local deadline = tidepool.now() + PATIENCE
  while not condition() do
    assert(tidepool.now() < deadline, "the condition never came true")
    tidepool.sleep(0.001)
  end
end

function helpers.failure(future)
  local ok, err = future:result(PATIENCE)
  assert.is_false(ok)
  assert.not_equal("pending", err.kind)
  return err
end

function helpers.raised(fn, ...)
  local ok, err = pcall(fn, ...)
  assert.is_false(ok)
  return err
end

function helpers.contains(text, part) assert.matches(part, tostring(text), 1, true) end

function helpers.refuses(part, fn, ...) helpers.contains(helpers.raised(fn, ...), part) end

function helpers.transfer_refusal(pool, ...)
  local err = helpers.raised(function(...) pool:submit(...):get() end, ...)
  assert.equal("transfer", err.kind)
  assert.equal(1, pool:submit(math.abs, 1):get())
  return err.message
end

function helpers.has_counts(pool, expected)
  local stats, actual = pool:stats(), {}
  for name in pairs(expected) do
    actual[name] = stats[name]
  end
  assert.same(expected, actual)
end

function helpers.drain(channel)
  local values = {}
  while #channel > 0 do
    values[#values + 1] = channel:receive()
  end
  return values
end

function helpers.range(count)
  local list = {}
  for i = 1, count do
    list[i] = i
  end
  return list
end

function helpers.read(path)
  local file <close> = assert(io.open(path, "rb"))
  return file:read "a"
end

function helpers.write(path, text)
  local file <close> = assert(io.open(path, "wb"))
  assert(file:write(text))
  return path
end

function helpers.quote(word) return "'" .. word:gsub("'", "'\\''") .. "'" end

function helpers.folder()
  local pipe <close> = io.popen "mktemp -d"
  local path = pipe:read "l"
  return setmetatable({ path = path }, {
    __call = function(_, name) return path .. "/" .. name end,
    __close = function() os.execute("rm -rf " .. helpers.quote(path)) end,
  })
end

-- Holds those Lua blocks of a page that have a file name.
function helpers.folder_of_blocks(page)
  local folder = helpers.folder()
  for name, code in helpers.read(page):gmatch "```lua (%S+)\n(.-)```" do
    helpers.write(folder(name), code)
  end
  return folder
end

-- The names of this process's threads that start with `prefix`, as the system sees them.
function helpers.threads(prefix)
  local names = {}
  for id in require("lfs").dir "/proc/self/task" do
    local file <close> = tonumber(id) and io.open("/proc/self/task/" .. id .. "/comm") or nil
    local name = file and file:read "l"
    if name and name:sub(1, #prefix) == prefix then names[#names + 1] = name end
  end
  return names
end

-- LuaSocket makes this process ignore SIGPIPE, which a command must not inherit.
function helpers.shell(command)
  local folder <close> = helpers.folder()
  local line = "PATH=$PATH:$PWD/build/programs " -- what `make deps` has put there
    .. "timeout -s KILL %d env --default-signal sh -c %s >%s 2>%s </dev/null"
  local _, _, status =
    os.execute(line:format(2 * PATIENCE, helpers.quote(command), folder "out", folder "err"))
  return { status = status, out = helpers.read(folder "out"), err = helpers.read(folder "err") }
end

local root = require("lfs").currentdir()
local inherited_cpath = os.getenv "LUA_CPATH" or ";"
local function with_modules(folders, program)
  local cpath = folders:gsub(
    "(%S+) ?",
    function(name) return root .. "/build/" .. name .. "/?.so;" end
  )
  return ("env LUA_CPATH=%s %s"):format(helpers.quote(cpath .. inherited_cpath), program)
end
helpers.host = with_modules("spec", helpers.quote(root .. "/" .. helpers.build .. "/bin/tidepool"))
helpers.lua = os.getenv "TIDEPOOL_LUA" or "lua5.4"
helpers.stock_lua = with_modules("lua spec", helpers.lua)

-- Goes before an interpreter, and lets its script require the fixtures.
helpers.with_fixtures = ("LUA_PATH=%s "):format(
  helpers.quote("spec/fixtures/?.lua;" .. package.path)
)

-- Runs source text as a script, with `tidepool` already a local.
function helpers.script(source, interpreter, arguments)
  local folder <close> = helpers.folder()
  helpers.write(folder "job.lua", PRELUDE .. source)
  local command = "%s %s %s"
  return helpers.shell(
    command:format(interpreter or helpers.host, folder "job.lua", arguments or "")
  )
end

helpers.interpreters = { ["the command"] = helpers.host, ["stock Lua"] = helpers.stock_lua }

-- The same, on a terminal. Both output streams are in `out`.
function helpers.script_on_terminal(source, interpreter)
  local folder <close> = helpers.folder()
  helpers.write(folder "job.lua", PRELUDE .. source)
  local command = (interpreter or helpers.host) .. " " .. folder "job.lua"
  return helpers.shell(("script -qec %s /dev/null"):format(helpers.quote(command)))
end

function helpers.count(text, part) return select(2, text:gsub(part:gsub("%p", "%%%0"), "")) end

return helpers
