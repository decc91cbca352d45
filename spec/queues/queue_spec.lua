local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"
local contains, failure, raised = helpers.contains, helpers.failure, helpers.raised

describe("a queue #needs_own_executor", function()
  local site, queue, server
  lazy_setup(function()
    site, queue, server = open_site()
    site:serve "--max-workers 2 --allow seeded_ids"
  end)
  lazy_teardown(function() local _ <close> = site end)

  it("runs a module's function, or its name, with plain data", function()
    local null = require("probe").null
    local values = table.pack(
      nil,
      null,
      math.mininteger,
      2.0,
      -math.huge,
      "\0\255é",
      { 1, null, { [0] = false, [1.5] = {}, [true] = "" } },
      nil
    )
    for _, fn in ipairs { jobs.echo, "jobs.echo" } do
      local back = table.pack(queue:submit(fn, table.unpack(values, 1, 8)):get(60))
      assert.same(values, back)
      assert.equal("float", math.type(back[4]))
    end
  end)

  it("gives each job other numbers, though its module seeds from the clock", function()
    local seen = {}
    for _ = 1, 60 do
      local id = queue:submit("seeded_ids.new"):get(60)
      assert.is_nil(seen[id])
      seen[id] = true
    end
  end)

  it("carries 10 MB, and 30 levels, there and back", function()
    local text, deep = ("é"):rep(5000000), {}
    for _ = 2, 30 do
      deep = { deep }
    end
    assert.is_true(text == queue:submit(jobs.echo, text):get(60))
    assert.same(deep, queue:submit(jobs.echo, deep):get(60))
    assert.same(deep, failure(queue:submit(jobs.raise, deep)).value)
  end)

  it("refuses what is not plain data, and says why", function()
    local cycle = {}
    cycle[1] = cycle
    for part, value in pairs {
      ["a function"] = { print },
      ["holds itself"] = cycle,
      ["a metatable"] = setmetatable({ name = "x" }, { __index = { greet = print } }),
      ["a userdata"] = tidepool.channel(),
      ["a key that"] = { [{}] = 1 },
      ["16 MiB"] = ("x"):rep(1 << 24),
    } do
      local err = raised(queue.submit, queue, jobs.echo, 1, value)
      assert.equal("transfer", err.kind)
      assert.matches("^argument 2 .*" .. part, err.message)
    end
    local err = raised(queue.submit, queue, function() end)
    assert.equal("transfer", err.kind)
    contains(err, "put it in a module")
    contains(failure(queue:submit(jobs.closure)), "transfer: result 1 cannot be stored")
  end)

  it("gives a job's error, with its value and traceback", function()
    local err = failure(queue:submit(jobs.raise, { code = 4 }))
    assert.same({ "error", { code = 4 } }, { err.kind, err.value })
    contains(err.traceback, "jobs.lua")
  end)

  it("applies limits, and survives a crash", function()
    local gate = site:gate "timeout"
    assert.equal(
      "timeout",
      failure(queue:with({ timeout = 0.05 }):submit(jobs.hold, gate.path)).kind
    )
    assert.equal("memory", failure(queue:with({ memory_limit = 1 << 20 }):submit(jobs.hoard)).kind)
    assert.equal("crashed", failure(queue:submit(jobs.crash)).kind)
    assert.equal(1, queue:submit(jobs.echo, 1):get(60))
  end)

  it("retries as often as it is told", function()
    local retried, enough, short =
      queue:with { retries = 2, retry_delay = 0.01 }, site:gate "a", site:gate "b"
    assert.is_true(retried:submit(jobs.fail_until, enough.path, 3):get(60))
    contains(failure(retried:submit(jobs.fail_until, short.path, 4)), "not yet")
    assert.same({ 3, 3 }, { enough.runs(), short.runs() })
  end)

  it("runs nothing outside the allowed modules", function()
    local path = site:gate("touched").path
    assert.equal("rejected", failure(queue:submit("os.execute", "echo >" .. path)).kind)
    assert.equal(0, jobs.runs(path))
    contains(failure(queue:submit "jobs.missing"), "missing")
  end)

  it("maps lists and iterators, and leaves no item in the server", function()
    local keys = server:call "DBSIZE"
    assert.same(helpers.range(1500), queue:map(jobs.echo, helpers.range(1500)))
    assert.is_true(server:call "DBSIZE" <= keys + 2)
    local seen = {}
    for index, ok, value in queue:with({ window = 2 }):imap(jobs.half, ("2 3 8"):gmatch "%d") do
      seen[index] = ok and value or value.message
    end
    assert.same({ 1, "odd", 4 }, seen)
    assert.equal(2, raised(queue.map, queue, jobs.half, { 2, 3, 4 }).index)
    assert.equal(3, raised(queue.map, queue, jobs.echo, { 1, 2, print }).index)
  end)

  it("has futures that mix with a pool's", function()
    local pool <close> = tidepool.new { isolation = "state" }
    local remote, here = queue:submit(jobs.echo, 1), pool:submit(jobs.echo, 2)
    assert.same({ 1, 2 }, tidepool.all { remote, here })
    assert.equal(2, pool:when({ queue:submit(jobs.echo, 1), here }, math.max):get(60))
    assert.equal(
      1,
      pool:submit(function(job) return job:get() end, queue:submit(jobs.echo, 1)):get(60)
    )
    local late, inbox <close> = queue:after(1e6, jobs.echo), tidepool.inbox()
    assert.equal(3, (tidepool.any { late, queue:submit(jobs.echo, 3) }))
    assert.equal("cancelled", late:status())
    late = inbox:add(queue:after(1e6, jobs.echo))
    assert.is_true(pool:submit(function() return late:cancel() end):get(60))
    assert.equal(late:id(), inbox:take(60):id())
    assert.is_nil(here:id())
  end)

  it("gives the same job for the same id, to any client", function()
    local gate, other = site:gate "once", site:connect()
    local first = queue:with({ id = "a\0{b}\r\n" }):submit(jobs.hold, gate.path)
    gate.await_runs(1)
    local second, found =
      other:with({ id = first:id() }):submit(jobs.hold, gate.path),
      site:connect():future(first:id())
    assert.equal("running", found:status())
    gate.open()
    assert.same({ 1, 1, 1 }, tidepool.all { first, second, found })
    assert.equal(1, queue:with({ id = first:id() }):submit(jobs.hold, gate.path):get(60))
    assert.is_nil(queue:future "unknown")
  end)

  it("cancels a job that is scheduled or running", function()
    local own_site <close>, own = open_site()
    local gate = own_site:gate()
    own_site:serve "--max-workers 1" -- so the last job runs only if the other was stopped
    local late, running = own:after(1e6, jobs.echo), own:submit(jobs.hold, gate.path)
    gate.await_runs(1)
    assert.equal("scheduled", late:status())
    assert.same({ true, true, false }, { late:cancel(), running:cancel(), running:cancel() })
    assert.equal("cancelled", failure(own_site:connect():future(running:id())).kind)
    assert.equal(5, own:after(0.01, jobs.echo, 5):get(60))
  end)

  it("lets results expire, and keeps failures until they are retried or forgotten", function()
    local brief, gate = site:connect { keep_results = 0.01 }, site:gate "again"
    local failed = brief:submit(jobs.fail_until, gate.path, 2)
    local hopeless = brief:submit(jobs.raise, "always")
    failure(failed)
    failure(hopeless)
    local done = brief:submit(jobs.echo)
    done:get(60)
    helpers.eventually(function() return not queue:future(done:id()) end)
    local listed = {}
    for id, err in queue:failed() do
      listed[id] = err.message
    end
    assert.equal("always", listed[hopeless:id()])
    assert.is_true(queue:retry(failed:id()):get(60))
    assert.is_nil(queue:retry(failed:id()))
    assert.same({ true, false }, { queue:forget(hopeless:id()), queue:forget(hopeless:id()) })
  end)

  it("ends its futures when it is closed, while its jobs go on", function()
    local gate, closing = site:gate "closing", site:connect()
    local future = closing:submit(jobs.hold, gate.path)
    closing:close()
    assert.equal("closed", failure(future).kind)
    assert.equal("closed", raised(closing.submit, closing, jobs.echo).kind)
    gate.open()
    assert.equal(1, queue:future(future:id()):get(60))
  end)

  it("counts over all clients, and is apart from a queue of any other name", function()
    local name = "a}:job:é b"
    local one, other = site:connect { name = name }, site:connect { name = name }
    one:submit(jobs.echo):cancel()
    one:after(1e6, jobs.echo)
    helpers.has_counts(other, { workers = 0, queued = 0, scheduled = 1, cancelled = 1 })
    local futures = { one:submit(jobs.raise, "x"), one:submit(jobs.echo) }
    helpers.has_counts(other, { queued = 2, active = 0, completed = 0 })
    site:serve("--name " .. helpers.quote(name))
    assert.is_true(futures[1]:wait(60) and futures[2]:wait(60))
    helpers.has_counts(other, { workers = 1, queued = 0, active = 0, completed = 1, failed = 1 })
  end)

  it("refuses a bad option by name", function()
    for name, value in pairs { key = {}, priority = "x", timeout = -1, id = {}, retry_if = 1 } do
      helpers.refuses("'" .. name .. "'", queue.with, queue, { [name] = value })
    end
    helpers.refuses("'keep_results'", redis.connect, server.url, { keep_results = -1 })
    helpers.refuses("'allow'", queue.serve, queue, tidepool.new(), {})
    helpers.refuses("not for a map", queue.map, queue:with { id = 1 }, jobs.echo, {})
  end)

  for name, interpreter in pairs(helpers.interpreters) do
    it("serves on a script's own pool until that is shut down, in " .. name, function()
      local result = helpers.script(
        [[
        local queue = require("tidepool.redis").connect(arg[1], { name = "own" })
        local pool = tidepool.new { isolation = "state", init = function() os = { answer = 42 } end }
        local future = queue:submit("math.abs", -3)
        queue:after(1e6, "math.abs", 1) -- which must not keep the script from ending
        tidepool.new({ isolation = "state" }):when({ future }, function() pool:shutdown() end)
        queue:serve(pool, { allow = { "math" } })
        print(future:get())
      ]],
        interpreter,
        server.url
      )
      assert.same({ status = 0, out = "3\n", err = "" }, result)
    end)
  end
end)

describe("a queue that a worker process leaves open #needs_own_executor", function()
  -- Returns once the listener has subscribed, which it does on a thread of its own.
  local function leave_open(url, has_subscribed)
    _G.queue = _G.queue or require("tidepool.redis").connect(url, { name = "left" })
    _G.future = _G.future or _G.queue:with({ id = "late" }):after(1e6, "math.abs", 1)
    has_subscribed:receive()
    return _G.future:wait(0)
  end

  local function run_on(pool, server)
    local has_subscribed = tidepool.channel()
    local future = pool:submit(leave_open, server.url, has_subscribed)
    helpers.eventually(function() return server:figure "pubsub_channels" == 1 end)
    has_subscribed:close()
    assert.is_false(future:get())
  end

  it("stops listening when its state's pools have finished", function()
    local server <close> = require("programs").redis "--appendonly yes"
    local pool <close> = tidepool.new { isolation = "process", min_workers = 1 }
    run_on(pool, server)
    helpers.eventually(function() return server:figure "connected_clients" == 1 end)
    assert.equal("scheduled", server:call("HGET", "tidepool:{left}:job:late", "state"))
  end)

  it("goes on listening in a state that is kept", function()
    local server <close> = require("programs").redis "--appendonly yes"
    local pool <close> = tidepool.single { isolation = "process", reuse_state = true }
    run_on(pool, server)
    run_on(pool, server)
  end)
end)

describe("connecting to a queue #needs_own_executor", function()
  local has_tls = helpers.read(helpers.build .. "/flags"):find "TIDEPOOL_TLS"

  -- Debian 12's hiredis has no TLS. The port for Lua 5.5 has one that does.
  if has_tls then
    it("by TLS runs a job, and checks the server's certificate and name", function()
      local folder <close> = helpers.folder()
      local certificate, key = folder "certificate", folder "key"
      local request =
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -out %s -keyout %s"
      assert.equal(0, helpers.shell(request:format(certificate, key)).status)
      local listener = assert(require("socket").bind("127.0.0.1", 0))
      local port = select(2, listener:getsockname())
      listener:close()
      local flags =
        "--bind 127.0.0.1 --tls-port %d --tls-cert-file %s --tls-key-file %s --tls-auth-clients no"
      local site <close> = open_site(flags:format(port, certificate, key))
      site:serve()
      local function submit(host, trusted, query)
        return helpers.script(
          'print(#require("tidepool.redis").connect(arg[1]):submit(require("jobs").echo, ("x"):rep(1 << 20)):get())',
          ("SSL_CERT_FILE=%s %s%s"):format(trusted, helpers.with_fixtures, helpers.host),
          ("rediss://%s:%d%s"):format(host, port, query or "")
        )
      end
      assert.same({ status = 0, out = "1048576\n", err = "" }, submit("localhost", certificate))
      contains(submit("127.0.0.1", certificate).err, "unavailable")
      assert.equal(0, submit("127.0.0.1", certificate, "?tls_name=localhost").status)
      contains(submit("localhost", "/dev/null").err, "unavailable")

      site.server:call("CONFIG", "SET", "tls-ca-cert-file", certificate, "tls-auth-clients", "yes")
      local url = "rediss://localhost:" .. port
      helpers.refuses("`cert`", redis.connect, url, { ca = certificate })
      helpers.refuses("'ca' is missing", redis.connect, url, { ca = "none.pem" })
      local queue <close> = redis.connect(url, { ca = certificate, cert = certificate, key = key })
      assert.equal(1, queue:submit(jobs.echo, 1):get(60))
    end)
  end

  it("logs in, picks a database, and shows no password", function()
    local site <close>, _, server = open_site()
    server:call("ACL", "SETUSER", "me", "on", ">se@cr/et", "~tidepool:*", "&tidepool:*", "+@all")
    local queue <close> = redis.connect(("unix://me:se%%40cr%%2Fet@%s?db=2"):format(server.path))
    queue:submit(jobs.echo)
    contains(server:call("INFO", "keyspace"), "db2:keys=2")
    for url, part in pairs {
      ["unix://me:secret@" .. server.path] = "unavailable: the server at",
      ["unix://:secret@" .. server.path .. ".none"] = "No such file",
      ["redis://:secret@host:99999"] = "is malformed",
      ["http://:secret@host"] = "no known scheme",
      ["rediss://:secret@127.0.0.1:1"] = has_tls and "refused" or "built with TLS",
    } do
      local message = tostring(raised(redis.connect, url))
      contains(message, part)
      assert.not_matches("secret", message)
    end
    assert.equal(0, site:connect():stats().queued)
  end)
end)

describe("the manual's page on queues", function()
  it("has scripts that work", function()
    local site <close> = open_site()
    local folder <close> = helpers.folder_of_blocks "docs/queues.md"
    local function run(arguments)
      local command = "cd %s; TIDEPOOL_REDIS_URL=%s %s %s"
      return helpers.shell(command:format(folder.path, site.server.url, helpers.host, arguments))
    end
    local _ <close> = require("programs").start(
      ("env -C %s %s worker.lua %s"):format(folder.path, helpers.host, site.server.url)
    )
    assert.same({ status = 0, out = "3\n1\t2\n", err = "" }, run "submit.lua")
    assert.same({ status = 0, out = "", err = "" }, run "nightly.lua")
    assert.same({ status = 0, out = "2\n", err = "" }, run "morning.lua")
    assert.same({ status = 0, out = "1\t2\n", err = "" }, run "etl.lua")
  end)
end)
