local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local contains, failure = helpers.contains, helpers.failure

local function key(name) return "tidepool:{default}:" .. name end

-- As docs/queue-format.md tells another language to.
local function submit_raw(server, id, fields)
  local words = { "HSET", key("job:" .. id) }
  local job = { version = 1, state = "queued", ["function"] = "jobs.echo" }
  for name, value in pairs(fields) do
    job[name] = value
  end
  for name, value in pairs(job) do
    table.move({ name, value }, 1, 2, #words + 1, words)
  end
  server:call(table.unpack(words))
  server:call("XADD", key "ready", "*", "job", id)
end

-- Users have stored these bytes. They must never change.
local ARGUMENTS = "\x9A\xC0\xC7\x00\x00\xC3\xFF\xCD\x01\x2C\xCB\x3F\xF8\0\0\0\0\0\0\xA2é\xC4\x01\xFF"
  .. "\x92\xC0\x90\x81\xA1k\x01"
local OPTIONS = "\x91\x81\xA7retries\x02"
local FAILURE = "\x94\xA5error\xA2no\xA5trace\x81\xA4code\x04"

describe("a queue's format #needs_own_executor", function()
  local null = require("probe").null
  local values = table.pack(nil, null, true, -1, 300, 1.5, "é", "\255", { null, {} }, { k = 1 })

  it("is what is written", function()
    local site <close>, queue, server = open_site()
    local future =
      queue:with({ id = "j", retries = 2 }):submit(jobs.echo, table.unpack(values, 1, 10))
    assert.same(
      { "3", "queued", "jobs.echo", ARGUMENTS, OPTIONS, "86400000" },
      server:call(
        "HMGET",
        key "job:j",
        "version",
        "state",
        "function",
        "arguments",
        "options",
        "keep"
      )
    )
    assert.same({ "job", "j" }, server:call("XRANGE", key "ready", "-", "+")[1][2])
    site:serve()
    future:get(60)
    assert.same({ "done", ARGUMENTS }, server:call("HMGET", key "job:j", "state", "outcome"))
    site:connect({ name = "{%}" }):submit(jobs.echo)
    assert.equal(1, server:call("XLEN", "tidepool:{%7B%25%7D}:ready"))
  end)

  it("is read in every state", function()
    local site <close>, queue, server = open_site()
    submit_raw(server, "queued", { arguments = ARGUMENTS, options = OPTIONS })
    submit_raw(server, "done", { state = "done", outcome = ARGUMENTS })
    submit_raw(server, "failed", { state = "failed", outcome = FAILURE })
    submit_raw(server, "cancelled", { state = "cancelled" })
    submit_raw(server, "scheduled", { state = "scheduled", entry = "", arguments = ARGUMENTS })
    server:call("ZADD", key "delayed", 1, "scheduled")
    server:call("ZADD", key "failed", 1, "failed")
    site:serve()
    for _, id in ipairs { "queued", "done", "scheduled" } do
      assert.same(values, table.pack(queue:future(id):get(60)))
    end
    local id, err = queue:failed()()
    assert.same(
      { "failed", "error", "no", "trace", { code = 4 } },
      { id, err.kind, err.message, err.traceback, err.value }
    )
    assert.equal("cancelled", queue:future("cancelled"):status())
  end)

  it("is written by the manual's commands", function()
    local site <close>, queue, server = open_site()
    local commands = helpers.read("docs/queue-format.md"):match "```redis\n(.-)```"
    require("tidepool").run({ "redis-cli", "-s", server.path }, { input = commands:rep(2) })
    local delayed = commands:gsub("first", "second"):gsub(" 0\n", " 50\n")
    require("tidepool").run({ "redis-cli", "-s", server.path }, { input = delayed })
    site:serve "--allow math"
    assert.same({ 7, 7 }, { queue:future("first"):get(60), queue:future("second"):get(60) })
    helpers.has_counts(queue, { completed = 2, queued = 0, scheduled = 0 })
  end)
end)

describe("a queue's worker #needs_own_executor", function()
  it("fails a malformed job alone", function()
    local site <close>, queue, server = open_site()
    local worker = site:serve()
    server:call("SET", key "job:string", "x")
    server:call("XADD", key "ready", "*", "job", "string")
    server:call("XADD", key "ready", "*", "job", "absent")
    server:call("XADD", key "ready", "*", "other", "field")
    for part, fields in pairs {
      ["not one MessagePack array"] = { arguments = "\x92\x01" },
      ["nested too deep"] = { arguments = ("\x91"):rep(99) },
      ["100,000 values"] = { arguments = "\xDD\0\2\0\0" .. ("\0"):rep(1 << 17) },
      ["too large for Lua"] = { arguments = "\x91\xCF" .. ("\xFF"):rep(8) },
      ["a key is not"] = { arguments = "\x91\x81\x90\x01" },
      ["extension"] = { arguments = "\x91\xD4\x05\x00" },
      ["16 MiB"] = { arguments = ("x"):rep(17 << 20) },
      ["not a map"] = { options = "\x91\x01" },
      ["'timeout'"] = { options = "\x91\x81\xA7timeout\xA1x" },
      ["valid version"] = { version = "one" },
      ["version, state"] = { state = "odd" },
      ["not in a module"] = { ["function"] = "jobs" },
    } do
      submit_raw(server, part, fields)
      contains(failure(queue:future(part)), part)
    end
    submit_raw(server, "result", { state = "done", outcome = "\xC1" })
    contains(failure(queue:future "result"), "stored result cannot be read")
    submit_raw(server, "sound", { arguments = "\x91\x01", keep = "x", retries_used = "x" })
    assert.equal(1, queue:future("sound"):get(60))
    assert.matches(
      "^%C* ready for jobs %C*\n$",
      (worker:output():gsub("[^\n]* failed: [^\n]*\n", ""))
    )
    helpers.has_counts(queue, { queued = 0, active = 0, failed = 12 })
  end)

  it("leaves a job of a newer version alone, and says so", function()
    local site <close>, queue, server = open_site()
    submit_raw(server, "new", { version = 4, arguments = "unknown" })
    local before, worker = server:call("HGETALL", key "job:new"), site:serve()
    assert.equal(1, queue:submit(jobs.echo, 1):get(60))
    contains(worker:output(), "job 'new' is of format version 4")
    assert.same(before, server:call("HGETALL", key "job:new"))
    assert.equal(1, queue:stats().scheduled + queue:stats().queued + queue:stats().active)
  end)
end)
