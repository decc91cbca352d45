local helpers = require "spec.helpers"
local jobs = require "jobs"
local json = require "dkjson"
local open_site = require "spec.queues.site"
local contains = helpers.contains

describe("the command #needs_own_executor", function()
  local ODD = 'a "b"\n\27[2Jé'
  local site, queue, server, gate
  lazy_setup(function()
    site, queue, server = open_site()
    gate = site:gate()
    site:serve()
    queue:with({ id = "held" }):submit(jobs.hold, gate.path)
    queue:with({ id = "done" }):submit(jobs.echo, ODD, nil, { k = 0.5 }):wait()
    queue:with({ id = ODD, name = ODD }):submit(jobs.raise, ODD):wait()
    site:connect({ name = "{" .. ODD }):after(1000, jobs.echo)
    gate.await_runs(1)
  end)
  lazy_teardown(function() local _ <close> = site end)

  local function shell(words)
    return helpers.shell("TIDEPOOL_REDIS_URL=" .. server.url .. " " .. site:command(words))
  end

  local function objects(words)
    local list = {}
    for line in shell(words .. " --json").out:gmatch "(.-)\n" do
      list[#list + 1] = assert(json.decode(line))
    end
    return list
  end

  it("lists the queues, and each running job with its id and age", function()
    assert.matches(
      "^queue 'default'.*\nrunning held  jobs.hold  [%d.]+ s on .*\nqueue '{a",
      shell("status").out
    )
    local default, other = table.unpack(objects "status")
    assert.same(
      { "held", 1, "{" .. ODD, 1 },
      { default.running[1].id, default.failed, other.name, other.scheduled }
    )
  end)

  it("lists and shows jobs, whose text stays text", function()
    local failed = objects("queue list failed")[1]
    assert.same(
      { ODD, ODD, { ODD }, ODD },
      { failed.id, failed.name, failed.arguments, failed.error.message }
    )
    assert.same({ ODD, nil, { k = 0.5 } }, objects("queue show done")[1].results)
    assert.equal(3, helpers.count(shell("queue list").out, "\n"))
    for _, words in ipairs { "queue list", "status", "queue show " .. helpers.quote(ODD) } do
      local result = shell(words)
      assert.same({ 0 }, { result.status, result.out:find "\27" })
    end
    contains(shell("queue show absent").err, "no job has the id 'absent'")
  end)

  it("cancels jobs", function()
    local late = queue:with({ id = "--late" }):after(1000, jobs.echo)
    local result = shell "queue cancel -- --late done"
    assert.same(
      { 1, "cancelled 1 job(s)\n", "cancelled" },
      { result.status, result.out, late:status() }
    )
    queue:forget "--late"
  end)

  it("refuses a queue that has never been used", function()
    for _, words in ipairs { "pause", "list", "retry --all", "purge done" } do
      contains(shell("queue --name tpyo " .. words).err, "queue 'tpyo' has never been used")
    end
  end)
end)
