local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"
local contains, eventually, failure = helpers.contains, helpers.eventually, helpers.failure

local function numbers_in(path)
  local numbers = {}
  for line in io.lines(path) do
    numbers[#numbers + 1] = tonumber(line)
  end
  return numbers
end

describe("a queue's order #needs_own_executor", function()
  it("is by priority, then by arrival, and a key's jobs wait their turn", function()
    local site <close>, queue, server = open_site()
    local log = server.folder .. "/runs"
    for number, options in ipairs {
      { priority = -1 },
      {},
      { key = "k" },
      { priority = 5 },
      { key = "k", priority = 9 },
      { priority = 5 },
    } do
      queue:with(options):submit(jobs.record, { log = log, number = number })
    end
    local pool <close> = tidepool.new { max_workers = 1, isolation = "state" }
    site:serve "--max-workers 1"
    assert.is_true(pool:submit(function() return queue:wait_idle(60) end):get())
    local place = {}
    for at, number in ipairs(numbers_in(log)) do
      place[number] = at
    end
    assert.same({ 1, 2 }, { place[4], place[6] })
    assert.is_true(place[5] > place[3] and place[1] > place[2] and place[1] > place[3])
  end)

  it("holds for a key through a retry and its worker's death", function()
    local site <close>, queue, server = open_site()
    local gate, path, line = site:gate(), server.folder .. "/tries", queue:with { key = 1 }
    line:with({ retries = 1, retry_delay = 0.05 }):submit(jobs.fail_until, path, 2)
    line:submit(jobs.hold, gate.path)
    local last, worker = line:submit(jobs.runs, gate.path), site:serve "--lease 0.5"
    gate.await_runs(1)
    assert.equal(2, jobs.runs(path))
    worker:kill()
    site:serve "--lease 0.5"
    gate.await_runs(2)
    gate.open()
    assert.equal(2, last:get(60))
  end)

  it("is that of --name among queues", function()
    local site <close>, _, server = open_site()
    local log, futures = server.folder .. "/runs", {}
    for number, name in ipairs { "low", "high" } do
      futures[number] =
        site:connect({ name = name }):submit(jobs.record, { log = log, number = number })
    end
    site:serve "--name high --name low --max-workers 1"
    tidepool.all(futures, 60)
    assert.same({ 2, 1 }, numbers_in(log))
  end)
end)

describe("a queue's jobs #needs_own_executor", function()
  it("wait for others, with no script, and fail with them", function()
    local site <close>, queue = open_site()
    local submitter = site:connect()
    local inputs = { submitter:submit(jobs.echo, 1), submitter:submit(jobs.echo, 2) }
    submitter:with({ id = "sum" }):when(inputs, jobs.add)
    submitter:with({ id = "bad" }):when({ submitter:submit(jobs.raise, "no") }, jobs.echo)
    submitter:close()
    site:serve()
    assert.equal(3, queue:future("sum"):get(60))
    contains(failure(queue:future "bad"), "no")
  end)

  it("repeat until cancelled, as the latest script asked", function()
    local site <close>, queue, server = open_site()
    local first, second = server.folder .. "/first", server.folder .. "/second"
    helpers.refuses("'id'", queue.every, queue, 1, jobs.mark, first)
    queue:with({ id = "tick" }):every(1000, jobs.mark, first)
    local other = site:connect()
    other:with({ id = "tick" }):every(0.01, jobs.mark, second)
    other:close()
    site:serve()
    eventually(function() return jobs.runs(second) >= 3 end)
    assert.is_true(queue:future("tick"):cancel())
    helpers.has_counts(queue, { scheduled = 0, queued = 0, active = 0, cancelled = 1 })
    assert.equal(0, jobs.runs(first))
  end)

  it("of a map with ids are run again only if they did not succeed", function()
    local site <close>, queue, server = open_site()
    local items = { { server.folder .. "/a", 1 }, { server.folder .. "/b", 2 } }
    local resumable = queue:with { id = function(item) return item[1] end }
    site:serve "--max-workers 1"
    helpers.refuses("not yet", resumable.map, resumable, jobs.fail_item_until, items)
    assert.same({ true, true }, resumable:map(jobs.fail_item_until, items))
    assert.same({ 1, 2 }, { jobs.runs(items[1][1]), jobs.runs(items[2][1]) })
  end)

  it("leave nothing with keep_results = 0", function()
    local site <close>, queue = open_site()
    site:serve()
    local future = queue:with({ keep_results = 0 }):submit(jobs.echo, ("x"):rep(20000))
    assert.equal(20000, #future:get(60))
    assert.is_nil(site:connect():future(future:id()))
  end)

  it("take what JSON and Penlight give as plain data, and refuse an object by its path", function()
    local site <close>, queue = open_site()
    site:serve()
    local decoded, list = require("dkjson").decode '{"a":[1]}', require("pl.stringx").split "a b"
    assert.same({ { a = { 1 } }, { "a", "b" } }, { queue:submit(jobs.echo, decoded, list):get(60) })
    local object = setmetatable({ x = 1 }, { __index = { method = print } })
    helpers.refuses(".rows[1]", queue.submit, queue, jobs.echo, { rows = { object } })
  end)

  it("that wait for their children in every slot cause a warning #plain", function()
    local site <close>, queue, server = open_site()
    local worker = site:serve "--max-workers 1"
    queue:submit(jobs.wait_for_child, server.url)
    eventually(function() return worker:output():find "queue:when" end)
    assert.equal(1, queue:stats().queued)
  end)
end)

describe("an operator #needs_own_executor", function()
  it("pauses a queue, lists its jobs, and purges them", function()
    local site <close>, queue = open_site()
    site:serve()
    queue:configure { paused = true, rate = 50 }
    assert.same({ true, 50 }, { site:connect():options().paused, queue:options().rate })
    local future = queue:with({ name = 'a "b"\n' }):submit(jobs.echo, 7)
    assert.is_false(queue:wait_idle(0.1))
    eventually(function() return queue:tasks("queued")[1] end)
    local listed = queue:tasks("queued")[1]
    assert.same({ future:id(), 'a "b"\n', 7 }, { listed.id, listed.name, listed.arguments[1] })
    assert.is_true(queue:stats().oldest > 0)
    helpers.refuses("cancel them", queue.purge, queue, "running")
    assert.equal(1, queue:purge "queued")
    assert.equal("cancelled", failure(future).kind)
    queue:configure { paused = false }
    assert.equal(1, queue:submit(jobs.echo, 1):get(60))
  end)

  it("does the same from a shell", function()
    local site <close>, queue, server = open_site()
    local function shell(words)
      local line = site:command(words):gsub("^env ", "env TIDEPOOL_REDIS_URL=" .. server.url .. " ")
      local result = tidepool.run { "sh", "-c", line }
      assert(result.ok, result.stderr)
      return result.stdout
    end
    site:serve()
    local future = queue:submit(jobs.fail_until, server.folder .. "/tries", 2)
    failure(future)
    contains(shell "queue pause", "paused queue 'default', which has 1 worker")
    assert.equal("retried 1 job(s)\n", shell "queue retry --all")
    contains(shell "status", "paused")
    shell "queue resume"
    assert.is_true(queue:future(future:id()):get(60))
    assert.matches('failed_total{queue="default",%S+ 1', shell "status --metrics")
    assert.equal("purged 1 job(s)\n", shell "queue purge done")
  end)

  it("frees a full server with purge, as its error says", function()
    local site <close>, queue, server = open_site()
    site:serve()
    for _ = 1, 20 do
      queue:submit(jobs.echo, ("x"):rep(1 << 18)):get(60)
    end
    server:call("CONFIG", "SET", "maxmemory", server:figure "used_memory" - (1 << 21))
    helpers.refuses("purge", queue.submit, queue, jobs.echo)
    assert.equal(20, queue:purge "done")
    eventually(function() return pcall(queue.submit, queue, jobs.echo) end)
  end)

  it("finds a queue's name as text in the metrics", function()
    local site <close> = open_site()
    site:connect({ name = 'é"\n' }):submit(jobs.echo)
    contains(tidepool.metrics(), 'queued{queue="é\\"\\n",')
  end)

  it("is told the real cause of a refusal", function()
    local _ <close>, _, server = open_site()
    server:call("ACL", "SETUSER", "reader", "on", "nopass", "+@connection")
    helpers.refuses("NOPERM", function()
      local queue <close> = redis.connect("unix://reader:@" .. server.path)
      queue:submit(jobs.echo)
    end)
    helpers.refuses("rediss://", redis.connect, server.url, { ca = "missing.pem" })
  end)
end)
