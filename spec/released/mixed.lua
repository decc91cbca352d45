-- A released commit's client and worker, beside today's, on one queue. Takes that commit's command.
local jobs = require "jobs"
local programs = require "programs"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"

local old, new = ..., arg[-1]
local server <close> = programs.redis "--appendonly yes"
local queue <close> = redis.connect(server.url)

local function serve(command)
  return programs.start(("%s serve %s --allow jobs --lease 1"):format(command, server.url))
end

local function as_old_client(code)
  local connect = ("local queue <close> = require('tidepool.redis').connect %q "):format(server.url)
  local result = tidepool.run { old, "-e", connect .. code }
  assert(result.ok, result.stderr)
end

-- The old release stores a job in every state.
do
  local worker <close> = serve(old)
  as_old_client(([[
    local function job(id, ...) return queue:with({ id = id }):submit(...) end
    job("done", "jobs.echo", 1):wait()
    job("failed", "jobs.fail_until", %q, 2):wait()
    queue:with({ id = "cancelled" }):after(1000, "jobs.echo"):cancel()
  ]]):format(server.folder .. "/tries"))
  assert(queue:submit(jobs.echo, "plain"):get(60) == "plain")
  assert(queue:map(jobs.echo, { 1, 2, 3 })[3] == 3)
  worker:kill()
end
local gate = server.folder .. "/gate"
do
  local _ <close> = serve(old)
  as_old_client(("queue:with({ id = 'running' }):submit('jobs.hold', %q)"):format(gate))
  programs.await(function() return jobs.runs(gate) == 1 end, "the old worker")
end
jobs.mark(gate .. ".open")
as_old_client [[
  queue:with({ id = "queued" }):submit("jobs.echo", 2)
  queue:with({ id = "scheduled" }):after(0.2, "jobs.echo", 3)
]]

local _ <close> = serve(new)
for id, result in pairs { done = 1, queued = 2, scheduled = 3, running = 2 } do
  assert(queue:future(id):get(60) == result, id)
end
assert(queue:future("cancelled"):status() == "cancelled" and queue:retry("failed"):get(60))
as_old_client "assert(queue:map('jobs.echo', { 4, 5 })[2] == 5)"

-- An old worker spoils no job that it cannot run.
local _ <close> = serve(old)
local futures = {}
for number = 1, 100 do
  futures[number] =
    queue:with({ key = number % 7, priority = number % 3 }):submit(jobs.echo, number)
end
assert(tidepool.all(futures, 60)[100] == 100)
