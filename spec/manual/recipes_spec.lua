-- Runs the blocks of docs/recipes.md that have a file name. docs_spec.lua runs the others.
local helpers = require "spec.helpers"
local http = require "socket.http"
local lfs = require "lfs"
local socket = require "socket"
local tidepool = require "tidepool"

local function folder_of_recipes() return helpers.folder_of_blocks "docs/recipes.md" end

local function run_in(folder, arguments, interpreter)
  return helpers.shell(("cd %s; %s %s"):format(folder.path, interpreter or helpers.host, arguments))
end

describe("the recipe for #needs_own_executor", function()
  it("a server on copas answers a light request while a heavy one waits", function()
    local folder <close> = folder_of_recipes()
    local command = "echo $$; LUA_PATH='/usr/share/lua/5.2/?.lua;;' exec %s %s 2>&1"
    local server <close> = io.popen(command:format(helpers.host, folder "copas_server.lua"))
    local id, port = server:read(), server:read():match "%d+$"
    local _ <close> = setmetatable({}, { __close = function() os.execute("kill -KILL " .. id) end })
    local function ask(request)
      local client = assert(socket.connect("127.0.0.1", port))
      assert(client:send(request .. "\n"))
      return client
    end
    local heavy = ask "report"
    assert.equal("pong", ask("ping"):receive())
    assert.equal("pong", ask("go on"):receive())
    assert.equal("the report", heavy:receive())
  end)

  it("a build makes what is out of date, and stops at an error", function()
    local folder <close> = folder_of_recipes()
    helpers.write(folder "main.c", "int code(void); int main(void) { return code(); }")
    helpers.write(folder "a b.c", "int code(void) { return 7; }")
    local function build() return run_in(folder, "build.lua main.c 'a b.c'") end
    assert.matches("^made .*%.o\nmade .*%.o\nmade program\n$", build().out)
    assert.equal(7, tidepool.run({ folder "program" }).code)
    assert.same({ status = 0, out = "", err = "" }, build())
    lfs.touch(helpers.write(folder "a b.c", "broken"), os.time() + 9, os.time() + 9)
    local run = build()
    assert.same({ 1, "", 1 }, { run.status, run.out, helpers.count(run.err, "a b.c:1:1: error") })
  end)

  it("a crawler keeps each host's order, and retries only what may pass", function()
    local pages = { ["/"] = 'href="/busy" href="/gone" href="/last"', ["/last"] = 'href="/"' }
    local function serve(server, requests)
      local refusals = 2
      server:settimeout(0.01)
      while true do
        local client = server:accept()
        if client then
          local path = client:receive():match "GET (%S+)"
          repeat
          until client:receive() == ""
          requests:send(path)
          refusals = refusals - (path == "/busy" and 1 or 0)
          local status = path == "/gone" and 404 or path == "/busy" and refusals >= 0 and 503 or 200
          client:send(("HTTP/1.0 %d X\r\n\r\n%s"):format(status, pages[path] or ""))
          client:close()
        end
      end
    end
    local folder <close>, servers = folder_of_recipes(), tidepool.cached()
    finally(function() servers:close(0) end)
    local logs, roots = { tidepool.channel(), tidepool.channel() }, {}
    for host, requests in ipairs(logs) do
      local server = assert(socket.bind("127.0.0.1", 0))
      roots[host] = ("http://127.0.0.1:%d/"):format(select(2, server:getsockname()))
      servers:submit(serve, tidepool.move(server), requests)
    end
    local run = run_in(folder, "crawl.lua " .. table.concat(roots, " "))
    assert.same({ 0, "", 6 }, { run.status, run.err, helpers.count(run.out, "fetched") })
    helpers.contains(run.out, ("failed\t%sgone\t404\n"):format(roots[1]))
    for _, requests in ipairs(logs) do
      assert.same({ "/", "/busy", "/busy", "/busy", "/gone", "/last" }, helpers.drain(requests))
    end
  end)

  -- ThreadSanitizer holds a signal back for as long as LuaSocket stays in `select`.
  it("a service serves metrics, reloads, and drains #plain", function()
    local folder <close> = folder_of_recipes()
    local function configure(greeting)
      helpers.write(
        folder "settings.lua",
        ("return { port = 0, workers = 2, greeting = %s }"):format(greeting)
      )
    end
    configure '"one"'
    local service = io.popen(
      ("cd %s; echo $$; exec %s service.lua settings.lua"):format(folder.path, helpers.host)
    )
    local id, port = service:read(), service:read():match "%d+"
    finally(
      function() return io.type(service) == "file" and tidepool.run { "sh", "-c", "kill -9 " .. id } end
    )
    local function get(path) return (http.request(("http://127.0.0.1:%d%s"):format(port, path))) end
    local function answer_to(signal)
      tidepool.run { "sh", "-c", ("kill -%s %s"):format(signal, id) }
      return service:read()
    end
    assert.equal("one", get "/")
    configure '"unfinished'
    helpers.contains(answer_to "HUP", "unfinished string")
    configure '"two"'
    assert.equal("reloaded", answer_to "HUP")
    local slow = assert(socket.connect("127.0.0.1", port))
    slow:send "GET / HTTP/1.0\r\n"
    helpers.contains(get "/metrics", 'tidepool_submitted_total{pool="web"} 3')
    assert.equal("draining", answer_to "TERM")
    slow:send "\r\n"
    assert.matches("200 OK.*two$", slow:receive "*a")
    assert.is_true(service:close())
  end)

  it("finding a hang names the item and its line, and the profile its function #plain", function()
    local folder <close> = folder_of_recipes()
    local command = "env -C %s %s --profile digits.folded digits.lua"
    local job <close> = require("programs").start(command:format(folder.path, helpers.host))
    helpers.eventually(function() return lfs.attributes(folder "digits.folded") end)
    helpers.eventually(function()
      job:signal "QUIT"
      tidepool.sleep(0.1)
      return job
        :output()
        :find "task 'digits.lua:2', item 3, attempt 1, running for %d+ ms\nstack traceback:\n\tdigits.lua:4: in function <"
    end)
    job:signal "INT"
    job:wait()
    assert.matches("profile: .-%%  function %(digits.lua:2%)", job:output())
  end)

  it("testing passes under busted, and a line hook like luacov's sees the task #plain", function()
    local folder <close> = folder_of_recipes()
    helpers.write(folder "mail.lua", 'return { send = function() error "really sent" end }')
    helpers.write(
      folder "hook.lua",
      [[
      debug.sethook(function(_, line)
        local info = debug.getinfo(2, "S")
        if info.short_src:find "job.lua" and info.linedefined == line then io.stderr:write(line, " ") end
      end, "l")
    ]]
    )
    local run =
      run_in(folder, "$(command -v busted) --helper=hook.lua job_spec.lua", helpers.stock_lua)
    helpers.contains(run.out, "2 successes / 0 failures / 0 errors")
    helpers.contains(run.err, "6 6 6 6")
  end)
end)
