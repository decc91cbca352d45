local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"
local contains, refuses = helpers.contains, helpers.refuses

describe("a queue's server #needs_own_executor", function()
  it("that could lose a job takes none, until the command in its error is run", function()
    for _, flags in ipairs { "--appendonly no", "--maxmemory 1gb --maxmemory-policy volatile-lru" } do
      local site <close>, queue, server = open_site(flags)
      local err = helpers.raised(queue.submit, queue, jobs.echo)
      assert.same({ "unavailable", 0 }, { err.kind, queue:stats().queued })
      local careless <close> = redis.connect(server.url .. "?durable=no")
      local id = careless:submit(jobs.echo, 1):id()
      site:serve()
      assert.equal(1, queue:future(id):get(60))
      server:call("CONFIG", "SET", err.message:match "config set (%S+) (%a+)")
      assert.equal(2, queue:submit(jobs.echo, 2):get(60))
    end
  end)

  it("that will not say how it is set is taken as it is", function()
    local _ <close>, queue = open_site "--appendonly no --rename-command INFO ''"
    assert.equal("queued", queue:submit(jobs.echo):status())
  end)

  it("has given each job to its replica when `submit` returns", function()
    local primary <close> = require("deployments").single "--appendonly no"
    local replica <close> = programs.redis("--replicaof 127.0.0.1 " .. primary.primary().port)
    helpers.eventually(function() return primary.primary():call("INFO"):find "state=online" end)
    local queue <close> = redis.connect(primary.url)
    for count = 1, 20 do
      queue:submit(jobs.echo)
      assert.equal(count, #replica:call("KEYS", "*:job:*"))
    end
    replica.program:signal "STOP"
    refuses("no replica has confirmed", queue.submit, queue, jobs.echo)
  end)

  it("that has become a replica is not believed", function()
    local _ <close>, queue, server = open_site()
    queue:stats()
    server:call("REPLICAOF", "127.0.0.1", 1)
    for method, argument in pairs { future = "id", wait_idle = 0, forget = "id", tasks = "queued" } do
      assert.equal("unavailable", helpers.raised(queue[method], queue, argument).kind)
    end
  end)

  it("is followed when its name moves, and a job that ends meanwhile is noticed", function()
    local primary <close> = require("deployments").single()
    local server = primary.primary()
    local successor <close> =
      programs.redis("--appendonly yes --replicaof 127.0.0.1 " .. server.port)
    helpers.eventually(function() return server:call("INFO"):find "state=online" end)
    local name = server.folder .. "/name"
    tidepool.run { "ln", "-s", server.path, name }
    local queue <close> = redis.connect("unix://" .. name)
    local _ <close> = programs.start(
      ("env %s%s serve unix://%s --allow jobs"):format(helpers.with_fixtures, helpers.host, name)
    )
    assert.equal(1, queue:submit(jobs.echo, 1):get(60))
    successor:call("REPLICAOF", "NO", "ONE")
    tidepool.run { "ln", "-sf", successor.path, name }
    server:call("REPLICAOF", "127.0.0.1", 1)
    assert.equal(2, queue:submit(jobs.echo, 2):get(25)) -- after 30 seconds, the client would ask about it anyway
  end)

  it("serves a user with the manual's ACL, and names a command that is missing", function()
    local site <close>, _, server = open_site()
    local rule = helpers.read("docs/queues.md"):match "```redis\n(.-)```"
    assert.equal("OK\n", tidepool.run({ "redis-cli", "-s", server.path }, { input = rule }).stdout)
    server.url = "unix://jobs:PASSWORD@" .. server.path .. "?db=1"
    local queue, worker = site:connect(), site:serve()
    local failed = queue:with({ key = 1, priority = 1, retries = 1 }):after(0.01, jobs.raise, "no")
    helpers.failure(queue:when({ failed }, jobs.echo))
    helpers.failure(queue:retry(failed:id()))
    queue:configure { rate = 1000 }
    assert.is_true(queue:with({ id = "tick" }):every(1000, jobs.echo):cancel())
    assert.same({ 1, 2 }, queue:map(jobs.echo, { 1, 2 }))
    assert.same({ 2, 2 }, { #queue:tasks "failed", queue:purge "failed" })
    assert.equal(0, helpers.shell(site:command("status " .. server.url)).status)
    worker:signal "TERM"
    assert.same({ 0, {} }, { worker:wait(), server:call("ACL", "LOG") })
    server:call("ACL", "SETUSER", "jobs", "-time")
    local _, refusal = pcall(queue.after, queue, 1, jobs.echo)
    local text = tostring(refusal) -- Redis 7.0 does not name the command, and later ones do
    assert.is_truthy(text:find "this user run TIME" or text:find "run the 'time' command", text)
  end)
end)

describe("a worker's password #needs_own_executor", function()
  it("is not shown by `ps`, nor inherited by its jobs", function()
    local site <close>, queue, server = open_site()
    server:call("ACL", "SETUSER", "me", "on", ">secret", "~*", "&*", "+@all")
    local url = "unix://me:secret@" .. server.path
    for _, form in ipairs {
      "%s serve --allow jobs " .. url,
      "env TIDEPOOL_REDIS_URL=" .. url .. " %s serve --allow jobs",
    } do
      local worker <close> = programs.start(form:format(site:command ""))
      assert.equal("", queue:submit(jobs.getenv, "TIDEPOOL_REDIS_URL"):get(60))
      for _, file in ipairs { "cmdline", "environ" } do
        assert.not_matches("secret", helpers.read(("/proc/%d/%s"):format(worker.id, file)))
      end
      contains(worker:output(), "ready for jobs")
      worker:signal "TERM"
      worker:wait()
    end
  end)
end)
