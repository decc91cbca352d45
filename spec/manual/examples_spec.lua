local helpers = require "spec.helpers"
local quote = helpers.quote

local function output(example)
  local run = helpers.shell(helpers.host .. " examples/" .. example)
  assert.same({ 0, "" }, { run.status, run.err })
  return run.out
end

local function as_saved_on_windows(text) return "\xEF\xBB\xBF" .. text:gsub("\n", "\r\n") .. "\r\n" end

describe("the example #needs_own_executor", function()
  it("word_count counts words, and shows the pool grow and shrink", function()
    local folder <close> = helpers.folder()
    local one = helpers.write(folder "an été.txt", as_saved_on_windows "The tide,\n\nthe café\n")
    local other = helpers.write(folder "other.txt", "the café")
    local text = output(("word_count.lua %s %s"):format(quote(one), other))
    assert.matches("^at first: +0 workers.*finished: +[12] workers.*later: +0 workers", text)
    assert.matches("6 words in 2 files\n +3 the\n +2 café\n +1 tide\n$", text)
  end)

  it("run_plugins reports on plugins that crash, hoard, loop and snoop #plain", function()
    local cpath = "LUA_CPATH=" .. helpers.quote("build/examples/?.so;" .. package.cpath)
    local command = cpath .. " build/bin/tidepool examples/run_plugins.lua "
    local run = helpers.shell(command .. "examples/plugins")
    assert.same({ 0, "" }, { run.status, run.err })
    assert.matches("^crash.lua +crashed.*SIGSEGV.*good.lua +ok +42\nhoard.lua +memory", run.out)
    assert.matches("pattern.lua +timeout.*snoop.lua +error.*global 'io'", run.out)
    local folder <close> = helpers.folder()
    helpers.write(folder "é t.lua", as_saved_on_windows "#!/usr/bin/env lua\nreturn 1")
    assert.matches("^é t.lua +ok +1\n$", helpers.shell(command .. folder.path).out)
  end)

  it("slow_calls gets every answer, up to 32 calls at a time", function()
    local peak =
      tonumber(output("slow_calls.lua"):match "^sum 40200, with at most (%d+) calls at once\n$")
    assert.is_true(peak > 2 and peak <= 32)
  end)

  it(
    "sort works on one worker and on four",
    function()
      assert.equal(
        ("sorted 100000 numbers in 16 tasks\n"):rep(2),
        output "sort.lua 1" .. output "sort.lua 4"
      )
    end
  )

  it(
    "periodic takes five samples",
    function() assert.matches("sample 5: load %d+%.%d%d\n$", output "periodic.lua") end
  )

  it("render writes a picture whose middle is in the set, and whose corner is not", function()
    local folder <close> = helpers.folder()
    assert.matches("64 by 48\n$", output("render.lua " .. quote(folder "é t.bmp") .. " 64"))
    local picture = helpers.read(folder "é t.bmp")
    assert.same({ "BM", #picture, 7 }, { ("<c2I4"):unpack(picture) })
    local function pixel(x, y) return picture:sub(55 + 3 * (64 * y + x)):sub(1, 3) end
    assert.is_true(pixel(40, 24) == "\0\0\0" and pixel(0, 0) ~= "\0\0\0")
  end)

  it("json_lines keeps order and reports bad records, however the file was saved", function()
    local folder <close> = helpers.folder()
    local saved = helpers.write(
      folder "commandes d'été.jsonl",
      as_saved_on_windows(helpers.read "examples/orders.jsonl")
    )
    for _, path in ipairs { "examples/orders.jsonl", saved } do
      local run = helpers.shell(helpers.host .. " examples/json_lines.lua " .. quote(path))
      assert.same({ 0, "shop-1\t10.00\ncafé-2\t30.00\nshop-5\t0.70\n" }, { run.status, run.out })
      assert.matches(
        "^[^\n]*Expected comma[^\n]*%(line 3 of [^\n]*\nno price or quantity %(line 4 of [^\n]*\n$",
        run.err
      )
    end
  end)

  it("json_lines names the cause, and fails, when no line is good", function()
    local folder <close> = helpers.folder()
    for text, cause in pairs {
      [""] = "no good order",
      ["7\n"] = "no price or quantity (line 1 of",
      ['{"price": nan, "quantity": 1}'] = "the total is not a finite number (line 1 of",
      [helpers.read("examples/orders.jsonl"):gsub("\n", "\r")] = "end in CR alone",
    } do
      local path = helpers.write(folder "orders", text)
      local run = helpers.shell(helpers.host .. " examples/json_lines.lua " .. path)
      assert.same({ 1, "" }, { run.status, run.out })
      helpers.contains(run.err, cause)
    end
  end)

  it(
    "pipeline sums squares",
    function() assert.equal("sum of squares: 333833500\n", output "pipeline.lua") end
  )

  it(
    "lookup factorises",
    function()
      assert.equal(
        "2 x 2 x 2 x 3 x 3 x 5\n3 x 5 x 17 x 257\n999983\n3 x 3 x 3 x 7 x 11 x 13 x 37\n",
        output "lookup.lua"
      )
    end
  )

  it("search finds text all through a tree", function()
    local folder <close> = helpers.folder()
    os.execute("mkdir -p " .. quote(folder "a b/é") .. " && ln -s .. " .. quote(folder "a b/loop"))
    helpers.write(folder "a b/é/deep", as_saved_on_windows "no\n50% (off)\n")
    helpers.write(folder "top", "nothing")
    assert.equal(folder "a b/é/deep:2:50% (off)\n", output("search.lua '% (' " .. folder.path))
  end)

  it("growth draws each policy", function()
    local picture = output "growth.lua"
    assert.matches("^<svg.*idle_first.*spawn_first.*queue_first.*</svg>\n$", picture)
    assert.equal(3, select(2, picture:gsub('<path d="M40 %d+H[^"]*" fill="none"', "")))
  end)

  it("echo_server leaks no descriptor over 10,000 connections", function()
    local count = helpers.is_sanitized and 1000 or 10000
    local command = "echo $$; exec %s examples/echo_server.lua 0 %d"
    local server = io.popen(command:format(helpers.host, count + 2))
    local process, port = server:read("n", "n")
    finally(function()
      if io.type(server) == "file" then os.execute("kill " .. process) end
    end)
    local function descriptors()
      local open = 0
      for _ in require("lfs").dir("/proc/" .. process .. "/fd") do
        open = open + 1
      end
      return open
    end
    local function talk(line)
      local client = assert(require("socket").connect("127.0.0.1", port))
      client:send(line .. "\r\n")
      client:shutdown "send"
      assert.equal(line:upper() .. "\n", client:receive "*a")
      client:close()
    end
    talk "first" -- until then the server is still starting, and opens files
    local at_first = descriptors()
    for number = 1, count do
      talk("line " .. number)
    end
    helpers.eventually(function() return descriptors() == at_first end)
    talk "last"
    assert.is_true(server:close())
  end)

  it("load_sqlite loads each good file whole, and nothing of a bad one", function()
    local folder <close> = helpers.folder()
    local command = { helpers.host, "examples/load_sqlite.lua", folder "data" }
    for number = 1, 9 do
      local text = "O'Neil,1\nZoë,2.5\n" .. (number == 3 and "no amount\n" or "")
      local path = helpers.write(folder("an été " .. number), as_saved_on_windows(text))
      command[#command + 1] = quote(path)
    end
    local run = helpers.shell(table.concat(command, " "))
    assert.same({ 1, 8 }, { run.status, helpers.count(run.out, ": 2 rows\n") })
    assert.equal(folder "an été 3: line 3 is not name,amount\n", run.err)
    local connection = require("luasql.sqlite3").sqlite3():connect(folder "data")
    local query = "SELECT count(*), sum(amount), min(name) FROM payments"
    local rows = connection:execute(query)
    assert.same({ 16, 28, "O'Neil" }, { rows:fetch() })
    rows:close()
    connection:close()
  end)

  it("of a queue counts primes on two workers, and leaves nothing running #plain", function()
    local run = helpers.shell "sh examples/queue/demo.sh build/bin/tidepool"
    assert.same({ 0, "", 2 }, { run.status, run.err:gsub("%C* ready for jobs %C*\n", "") })
    assert.matches("^78498 primes.*workers +2\n.*completed +100\n", run.out)
    for process in run.out:gmatch "worker [^\n]*:(%d+)\n" do
      assert.is_nil(io.open("/proc/" .. process))
    end
  end)

  it("minimal.c greets, in under 30 lines", function()
    assert.equal("hello, world\n", helpers.shell(helpers.build .. "/examples/minimal").out)
    assert.is_true(select(2, helpers.read("examples/minimal.c"):gsub("\n", "")) < 30)
  end)

  it("frame_loop.c moves its units, by a reloaded script too, while one never returns", function()
    local run = helpers.shell(helpers.build .. "/examples/frame_loop")
    assert.same({ 0, "" }, { run.status, run.err })
    assert.matches("scout rests at 5, 4\n.*scout rests at 0, 9\n", run.out)
    assert.matches("knight rests at 5, 4\n.*knight rests at 0, 9\n", run.out)
    assert.matches("dreamer gives up: [^\n]*time", run.out)
  end)

  it("server.c keeps answering while a handler loops forever", function()
    local server = io.popen("timeout 100 " .. helpers.build .. "/examples/server 0 1000")
    local port = server:read "n"
    local function send(line)
      local connection = assert(require("socket").connect("127.0.0.1", port))
      connection:send(line .. "\r\n")
      return connection
    end
    local endless = send "hits() while true do end"
    local asked = 0
    helpers.eventually(function()
      asked = asked + 1
      return tonumber((send("return hits()"):receive())) == asked + 1
    end)
    assert.equal("42", send("return 6 * 7"):receive())
    helpers.contains(send("io.open 'x'"):receive(), "global 'io'")
    assert.equal("bye", send("quit"):receive())
    helpers.contains(endless:receive(), "was cancelled")
    assert.is_true(server:close())
  end)
end)

describe("the example that runs spec files side by side #needs_own_executor #plain", function()
  local function run(folder)
    local command = "cd %s && %s %s/examples/parallel_busted.lua --busted='%s %s'"
    local busted = helpers.shell("command -v busted").out:match "%S+"
    local root = require("lfs").currentdir()
    return helpers.shell(command:format(folder.path, helpers.host, root, helpers.lua, busted))
  end

  it("runs them at once, keeps each one's output together, and fails if one does", function()
    local folder <close> = helpers.folder()
    os.execute("mkdir " .. folder "spec")
    local meeting = [[it("meets", function()
      print "%s begins"
      io.open("%s", "w"):close()
      repeat until io.open "%s"
      print "%s ends"
    end)]]
    helpers.write(folder "spec/a_spec.lua", meeting:format("a", "a", "b", "a"))
    helpers.write(folder "spec/é b_spec.lua", meeting:format("b", "b", "a", "b"))
    local result = run(folder)
    assert.equal(0, result.status, result.out .. result.err)
    for _, part in ipairs { "a begins\na ends\n", "b begins\nb ends\n", "\n2 successes / 0 fail" } do
      helpers.contains(result.out, part)
    end
    for source, counts in pairs {
      ['it("fails", function() assert.is_true(false) end)'] = "1 failures / 0 errors",
      ['os.execute "kill -KILL $PPID"'] = "0 failures / 1 errors",
    } do
      helpers.write(folder "spec/c_spec.lua", source)
      result = run(folder)
      assert.equal(1, result.status)
      helpers.contains(result.out, "FAILED spec/c_spec.lua")
      helpers.contains(result.out, "2 successes / " .. counts)
    end
  end)
end)
