-- `tidepool serve`, `tidepool status` and `tidepool queue`.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Client, options, outcomes = import "client", core.import "options", import "outcomes"
local tidepool = require "tidepool"

local USAGE = [[
usage: tidepool serve [URL] --allow MODULE[,MODULE...] [options]
       tidepool status [URL] [--metrics] [options]
       tidepool queue pause|resume [URL] [options]
       tidepool queue retry [URL] ID...|--all [options]
       tidepool queue purge [URL] STATUS [options]
Runs the jobs of a Redis queue, shows it, or changes it. The URL may come from TIDEPOOL_REDIS_URL.

  --name NAME        the queue; "default" if not given. serve takes several, the most urgent first
  --ca, --cert, --key FILE   for rediss://: the authority, and the client's certificate and key
  --allow MODULES    the modules that jobs may name; may be repeated
  --lease SECS       how long a silent worker keeps its jobs; 30
  --max-workers N    most jobs at once; the number of processors
  --isolation KIND   "process", or "state" for threads; process
  --grace SECS       after SIGTERM or SIGINT, how long running jobs get before they are handed back; 30
]]

local LATEST_FAILURES = 10

---What each flag takes. True is for one that takes nothing.
local OF_ALL = { name = tostring, ca = tostring, cert = tostring, key = tostring }
local FLAGS = {
  serve = {
    allow = tostring,
    lease = tonumber,
    ["max-workers"] = tonumber,
    isolation = tostring,
    grace = tonumber,
  },
  status = { metrics = true },
  queue = { all = true },
}

---@param status integer
---@param message string
local function quit(status, message)
  io.stderr:write("tidepool: ", message, "\n", status == 2 and USAGE or "")
  os.exit(status)
end

---@param command string
---@param words string[]
---@return table
local function parse(command, words)
  local given = { allow = {}, names = {} }
  while #words > 0 do
    local word = table.remove(words, 1)
    local flag, attached = word:match "^%-%-([%w-]+)=?(.*)"
    local convert = FLAGS[command][flag] or OF_ALL[flag]
    if flag == "help" or word == "-h" then
      io.write(USAGE)
      os.exit(0)
    elseif flag and not convert then
      quit(2, ("%s has no option --%s"):format(command, flag))
    elseif convert == true then
      given[flag] = true
    elseif flag then
      local value = word:find "=" and attached
        or table.remove(words, 1)
        or quit(2, word .. " needs a value")
      given[flag == "allow" and "modules" or flag] = convert(value)
        or quit(2, ("--%s takes a number"):format(flag))
      given.names[#given.names + 1] = flag == "name" and value or nil
      for module in (flag == "allow" and assert(value) or ""):gmatch "[^,%s]+" do
        table.insert(given.allow, module)
      end
    elseif command == "queue" and (given.url or not word:find "^[%a+]+://") then
      given[#given + 1] = word
    else
      given.url = given.url and quit(2, command .. " takes one URL") or word
    end
  end
  given.url = given.url or os.getenv "TIDEPOOL_REDIS_URL" or quit(2, command .. " needs a URL")
  given.names[1] = given.names[1] or "default"
  if #given.names > (command == "queue" and 1 or 32) then
    quit(2, command .. " has too many --name")
  end
  return given
end

local commands = {}

---Each checks its options, and gives the function that does its work.
---@param given table
---@return fun(clients: tidepool.redis.Client[])
function commands.serve(given)
  if #given.allow == 0 then quit(2, "serve needs --allow: the modules that jobs may name") end
  if given.isolation == "none" then quit(2, '--isolation takes "process" or "state"') end
  if given.grace and given.grace < 0 then
    quit(2, "--grace takes a number of seconds, 0 or more")
  end
  local settings = options.check("queue:serve", { allow = given.allow, lease = given.lease })
  for _, module in ipairs(given.allow) do
    if
      not (
        package.loaded[module] or package.searchpath(module, package.path .. ";" .. package.cpath)
      )
    then
      quit(1, ("module '%s' of --allow is not in LUA_PATH or LUA_CPATH"):format(core.label(module)))
    end
  end
  local pool = tidepool.new {
    name = given.names[1],
    isolation = given.isolation or "process",
    max_workers = given["max-workers"],
  }
  return function(clients)
    settings.signals, settings.grace = tidepool.signals("TERM", "INT"), given.grace or 30
    settings.logs = true
    import "serve"(clients, pool, settings)
    pool:close(0)
  end
end

---@param client tidepool.redis.Client
local function show(client)
  local stats, workers = client:stats()
  print(("queue '%s' at %s"):format(core.label(client.name), client.server.address.shown))
  for _, name in ipairs(client.STATS) do
    print(("  %-10s %d"):format(name, stats[name]))
  end
  print(("  %-10s %.1f s"):format("oldest", stats.oldest))
  local rate, paused =
    table.unpack(client:call { "HMGET", client.keys.prefix .. "settings", "rate", "paused" })
  io.write(
    rate and ("  %-10s %g\n"):format("rate", tonumber(rate) or 0) or "",
    paused and "  paused\n" or ""
  )
  for _, worker in ipairs(workers) do
    local shown, is_too_old = import("lease").shown_name(worker)
    print(
      ("worker %s%s"):format(
        shown,
        is_too_old and "  (release 0.2.0: too old for jobs of format 2, a rate or a pause)" or ""
      )
    )
  end
  local failed = client:call { "ZRANGE", client.keys.failed, 0, LATEST_FAILURES - 1, "REV" }
  for _, id in ipairs(failed) do
    local job = client:call { "HMGET", client.keys:job(id), "function", "outcome" }
    local err = outcomes.to_error(job[2])
    print(
      ("failed %s  %s  %s: %s"):format(
        core.label(id),
        core.label(job[1] or "?"),
        err.kind,
        core.label(err.message)
      )
    )
  end
end

---@param given table
---@return fun(clients: tidepool.redis.Client[])
function commands.status(given)
  return function(clients)
    for _, client in ipairs(clients) do
      (given.metrics and client.stats or show)(client)
    end
    io.write(given.metrics and import "metrics"(clients) or "")
  end
end

---@param client tidepool.redis.Client
---@param ids string[]
local function retry(client, ids)
  local count = 0
  for first = 1, #ids, 200 do
    local page = table.move(ids, first, math.min(first + 199, #ids), 1, {})
    count = count + client:run("retry", page, { native.random_name() })
  end
  print(("retried %d job(s)"):format(count))
  if count < #ids then quit(1, ("%d of those had not failed"):format(#ids - count)) end
end

---@param given table
---@return fun(clients: tidepool.redis.Client[])
function commands.queue(given)
  local action = table.remove(given, 1)
  if (action == "pause" or action == "resume") and #given == 0 then
    return function(clients)
      clients[1]:run("configure", {}, { "paused", action == "pause" and 1 or "" })
      local stats = clients[1]:stats() -- these show a mistyped name
      print(
        ("%sd queue '%s', which has %d worker(s) and %d queued job(s)"):format(
          action,
          core.label(clients[1].name),
          stats.workers,
          stats.queued
        )
      )
    end
  elseif action == "retry" and (#given > 0) ~= (given.all or false) then
    return function(clients)
      local client = clients[1]
      retry(client, given.all and client:call { "ZRANGE", client.keys.failed, 0, -1 } or given)
    end
  elseif action ~= "purge" or #given ~= 1 then
    quit(2, "queue takes pause, resume, retry with ids or --all, or purge with a status")
  end
  return function(clients)
    print(("purged %d job(s)"):format(import("listing").purge(clients[1], given[1])))
  end
end

---@param command "serve"|"status"|"queue"
---@param ... string
return function(command, ...)
  local given = parse(command, { ... })
  local ok, err = pcall(function()
    local work, clients = commands[command](given), {}
    for place, name in ipairs(given.names) do
      clients[place] = Client.connect(
        given.url,
        { name = name, ca = given.ca, cert = given.cert, key = given.key }
      )
    end
    given.has_begun = true
    work(clients)
  end)
  if ok then return end
  local is_misuse = type(err) == "string" and not given.has_begun
  quit(is_misuse and 2 or 1, (tostring(err):gsub("^%[string.-%]:%d+: ", "")))
end
