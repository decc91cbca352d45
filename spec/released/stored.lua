-- A released commit stores jobs in every state, and today's build opens and runs them. Takes that commit's
-- command.
local jobs = require "jobs"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"

local old, new = ..., arg[-1]
local server <close> = programs.redis "--appendonly yes"
local queue <close> = redis.connect(server.url)
local function path(name) return server.folder .. "/" .. name end

local function serve(command)
  return programs.start(
    ("%s serve %s --allow jobs --lease 1 --max-workers 2"):format(command, server.url)
  )
end

local function as_old_client(code)
  local start = [[
    local queue <close>, folder = require("tidepool.redis").connect %q, %q
    local function job(id, options)
      options = options or {}
      options.id = id
      return queue:with(options)
    end
  ]]
  local result = tidepool.run { old, "-e", start:format(server.url, server.folder) .. code }
  assert(result.ok, result.stderr)
end

local has_format_2 = tidepool.run({ old, "-v" }).stdout:match "tidepool (%S+)" >= "0.3"
do
  local _ <close> = serve(old)
  as_old_client [[
    job("done"):submit("jobs.echo", 1):wait()
    job("failed"):submit("jobs.fail_until", folder .. "/tries", 2):wait()
    job("cancelled"):after(1000, "jobs.echo", 4):cancel()
  ]]
  as_old_client(
    has_format_2 and 'job("failed when"):when({ queue:future "failed" }, "jobs.echo"):wait()' or ""
  )
  as_old_client "job('running'):submit('jobs.hold', folder .. '/gate')"
  programs.await(function() return jobs.runs(path "gate") == 1 end, "the old worker")
end
if has_format_2 then
  local worker <close> =
    programs.start(("%s serve %s --allow jobs --grace 0"):format(old, server.url))
  as_old_client "job('handed back'):submit('jobs.hold', folder .. '/second gate')"
  programs.await(function() return jobs.runs(path "second gate") == 1 end, "the old worker")
  worker:signal "TERM"
  worker:wait()
  as_old_client [[
    for number = 1, 3 do
      job("key " .. number, { key = "k", priority = number }):submit("jobs.mark", folder .. "/line")
    end
    job("when"):when({ queue:future "running", queue:future "done" }, "jobs.add")
    job("every"):every(0.05, "jobs.mark", folder .. "/ticks")
    queue:configure { rate = 1000 }
  ]]
end
as_old_client [[
  job("queued"):submit("jobs.echo", { a = 2, b = 2, c = 2, d = 2, e = 2 })
  job("scheduled"):after(0.2, "jobs.echo", 3)
]]
jobs.mark(path "gate.open")
jobs.mark(path "second gate.open")

-- These have no record of their calls, so what is stored of those is compared.
local function submit(id, ...) return queue:with({ id = id }):submit(...) end
assert(
  not pcall(submit, "queued", jobs.echo, { a = 3 }) and not pcall(submit, "done", jobs.count, 1)
)
local queued = submit("queued", jobs.echo, { e = 2, d = 2, c = 2, b = 2, a = 2 })

local _ <close> = serve(new)
local expected = { done = 1, scheduled = 3, running = 2 }
for id, result in
  pairs(has_format_2 and { ["handed back"] = 2, ["key 1"] = 1, ["key 3"] = 3, when = 3 } or {})
do
  expected[id] = result
end
for id, result in pairs(expected) do
  assert(queue:future(id):get(60) == result, id)
end
assert(queued:get(60).e == 2 and submit("done", jobs.echo, 1):get(60) == 1)
assert(
  queue:future("cancelled"):status() == "cancelled"
    and submit("cancelled", jobs.echo, 4):get(60) == 4
)
assert(select(2, queue:future("failed"):result()).message:find "not yet")
assert(queue:retry("failed"):get(60))
if has_format_2 then
  programs.await(function() return jobs.runs(path "ticks") >= 2 end, "the job that repeats")
  assert(queue:future("every"):cancel() and queue:options().rate == 1000)
  -- Its inputs' ids were not stored, so it gets them by being submitted again.
  queue:forget "failed when"
  assert(queue:with({ id = "failed when" }):when({ queue:future "failed" }, jobs.echo):get(60))
end
assert(queue:wait_idle(60))
