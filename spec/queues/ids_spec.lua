local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local tidepool = require "tidepool"
local contains, failure, refuses = helpers.contains, helpers.failure, helpers.refuses

describe("on a queue #needs_own_executor", function()
  local site, queue, server
  before_each(function()
    site, queue, server = open_site()
    site:serve "--max-workers 2 --allow dkjson"
  end)
  after_each(function() local _ <close> = site end)

  local function named(id, options)
    options = options or {}
    options.id = id
    return queue:with(options)
  end

  describe("an id", function()
    it("stands for one call, whatever the order of a table's keys", function()
      local view, forwards, backwards = named "a", {}, {}
      for number = 1, 50 do
        forwards["k" .. number], backwards["k" .. 51 - number] = number, 51 - number
      end
      assert.same(forwards, view:submit(jobs.echo, forwards):get(60))
      assert.same(forwards, view:submit(jobs.echo, backwards):get(60))
      refuses("other arguments", view.submit, view, jobs.echo, {})
      refuses("a call of jobs.echo", view.submit, view, jobs.count, forwards)
      refuses("a call of jobs.echo", view.every, view, 1, jobs.echo, forwards)
      local by_length = named(string.len)
      refuses("other arguments", by_length.map, by_length, jobs.echo, { "ann", "bob" })
    end)

    it("stands for one list of inputs", function()
      local view, first = named "w", named("in"):submit(jobs.echo, 1)
      assert.equal(1, view:when({ first }, jobs.echo):get(60))
      assert.equal(1, view:when({ first }, jobs.echo):get(60))
      refuses("inputs", view.when, view, { first, first }, jobs.echo)
      queue:forget "in"
      refuses(
        "an earlier job 'in'",
        view.when,
        view,
        { named("in"):submit(jobs.echo, 2) },
        jobs.echo
      )
    end)

    it("that was cancelled runs anew", function()
      named("a"):after(1000, jobs.echo, 1):cancel()
      assert.equal(1, named("a"):submit(jobs.echo, 1):get(60))
    end)

    it("that was forgotten or purged gets its own input", function()
      for _, how in ipairs { "forget", "purge" } do
        local gate = site:gate(how)
        local old = queue:submit(jobs.hold, gate.path)
        gate.await_runs(1)
        local first = named(how):when({ old }, jobs.echo)
        assert(
          how == "purge" and queue:purge "scheduled" == 1 or first:cancel() and queue:forget(how)
        )
        local second = named(how):when({ queue:when({ old }, jobs.add, 10) }, jobs.echo)
        gate.open()
        assert.same({ 11, "cancelled" }, { second:get(60), first:status() })
      end
    end)

    it("of `every` gets the latest options", function()
      local gate = site:gate()
      named("tick"):every(1000, jobs.echo)
      local future =
        named("tick", { keep_going = true }):every(0.01, jobs.fail_until, gate.path, 1000)
      gate.await_runs(3)
      assert.is_true(future:cancel())
    end)
  end)

  describe("a job of `when`", function()
    it("waits for its inputs again when it is retried", function()
      local path = server.folder .. "/late"
      local first, second = queue:submit(jobs.read, path), queue:submit(jobs.echo, 2)
      local last = queue:when({ queue:when({ first, second }, jobs.add) }, jobs.add, 10)
      contains(failure(last), "No such file")
      helpers.write(path, "1")
      contains(helpers.shell(site:command("queue retry --all " .. server.url)).out, "retried 3")
      assert.equal(13, queue:future(last:id()):get(60))
    end)

    it("has the result of an input that is deleted at once", function()
      for round = 1, 30 do
        local input = queue:after(0.002, jobs.echo, round)
        local waiting = queue:when({ input }, jobs.echo)
        input:get(60)
        assert(round % 2 == 0 and queue:forget(input:id()) or queue:purge "done" > 0)
        assert.equal(round, waiting:get(60))
      end
    end)

    it("is cancelled with an input that is purged", function()
      queue:configure { paused = true }
      local waiting = queue:when({ queue:submit(jobs.echo) }, jobs.echo)
      assert.equal(1, queue:purge "queued")
      assert.equal("cancelled", failure(waiting).kind)
    end)
  end)

  it("`all` cancels no job, and `any` only after a success", function()
    local late = queue:after(1000, jobs.echo)
    for _, combine in ipairs { tidepool.all, tidepool.any } do
      assert.equal("pending", helpers.raised(combine, { late }, 0.01).kind)
    end
    refuses("no", tidepool.all, { late, queue:submit(jobs.raise, "no") })
    assert.equal("scheduled", late:status())
    tidepool.any { late, queue:submit(jobs.echo) }
    assert.equal("cancelled", late:status())
  end)

  it("a rate that is raised holds at once, and delays end under a rate", function()
    queue:configure { rate = 0.001 }
    local first, second = queue:submit(jobs.echo, 1), queue:submit(jobs.echo, 2)
    assert.equal(1, first:get(60))
    queue:configure { rate = 1000 }
    assert.same({ 2, 3 }, { second:get(60), queue:after(0.01, jobs.echo, 3):get(60) })
  end)

  it("a value keeps its meaning, or is refused", function()
    local json = require "dkjson"
    assert.equal('{"filter":{}}', queue:submit(json.encode, (json.decode '{"filter":{}}')):get(60))
    for _, metatable in ipairs { { __tojson = print }, { __index = { 1, 2 }, __len = print } } do
      assert.equal(
        "transfer",
        helpers.raised(queue.submit, queue, jobs.echo, setmetatable({}, metatable)).kind
      )
    end
  end)

  it("a key or a priority past its limit is refused by name", function()
    for name, value in pairs { key = ("k"):rep(17 << 20), priority = (1 << 53) + 1 } do
      refuses(name, function() queue:with({ [name] = value }):submit(jobs.echo) end)
    end
  end)

  it("a reduce cuts its parts by size", function()
    local texts = {}
    for place = 1, 1200 do
      texts[place] = (" "):rep(place <= 40 and 1 << 20 or 0) .. "word"
    end
    assert.equal(1200 * 4 + (40 << 20), queue:reduce(0, jobs.add_length, jobs.add, texts))
  end)
end)
