-- `tidepool serve` and `tidepool status`.
---@type tidepool.Core, any, fun(name: string): any
local core, _, import = ...
local Client, options, outcomes = import "client", core.import "options", import "outcomes"
local tidepool = require "tidepool"

local USAGE = [[
usage: tidepool serve [URL] --allow MODULE[,MODULE...] [options]
       tidepool status [URL] [--name NAME]
Runs the jobs of a Redis queue, or shows it. The URL may come from TIDEPOOL_REDIS_URL.

  --name NAME        the queue; "default" if not given
  --allow MODULES    the modules that jobs may name; may be repeated
  --lease SECS       how long a silent worker keeps its jobs; 30
  --max-workers N    most jobs at once; the number of processors
  --isolation KIND   "process", or "state" for threads; process
  --grace SECS       after SIGTERM or SIGINT, how long running jobs get before they are handed back; 30
]]

local LATEST_FAILURES = 10

---What each flag takes.
local FLAGS = {
  serve = {
    name = tostring,
    allow = tostring,
    lease = tonumber,
    ["max-workers"] = tonumber,
    isolation = tostring,
    grace = tonumber,
  },
  status = { name = tostring },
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
  local given = { allow = {} }
  while #words > 0 do
    local word = table.remove(words, 1)
    local flag, attached = word:match "^%-%-([%w-]+)=?(.*)"
    if flag == "help" or word == "-h" then
      io.write(USAGE)
      os.exit(0)
    elseif flag then
      local convert = FLAGS[command][flag]
      if not convert then quit(2, ("%s has no option --%s"):format(command, flag)) end
      local value = word:find "=" and attached
        or table.remove(words, 1)
        or quit(2, word .. " needs a value")
      if flag == "allow" then
        for module in assert(value):gmatch "[^,%s]+" do
          table.insert(given.allow, module)
        end
      else
        given[flag] = convert(value) or quit(2, ("--%s takes a number"):format(flag))
      end
    else
      given.url = given.url and quit(2, command .. " takes one URL") or word
    end
  end
  given.url = given.url or os.getenv "TIDEPOOL_REDIS_URL" or quit(2, command .. " needs a URL")
  return given
end

local commands = {}

---Each checks its options, and gives the function that does its work.
---@param given table
---@return fun(client: tidepool.redis.Client)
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
    name = given.name or "default",
    isolation = given.isolation or "process",
    max_workers = given["max-workers"],
  }
  return function(client)
    settings.signals, settings.grace = tidepool.signals("TERM", "INT"), given.grace or 30
    settings.logs = true
    import "worker"(client, pool, settings)
    pool:close(0)
  end
end

---@return fun(client: tidepool.redis.Client)
function commands.status()
  return function(client)
    local stats, workers = client:stats()
    print(("queue '%s' at %s"):format(core.label(client.name), client.server.address.shown))
    for _, name in ipairs(client.STATS) do
      print(("  %-10s %d"):format(name, stats[name]))
    end
    for _, worker in ipairs(workers) do
      print(("worker %s"):format(core.label(worker:match "^(.*):%x+:%d+$" or worker)))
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
end

---@param command "serve"|"status"
---@param ... string
return function(command, ...)
  local given = parse(command, { ... })
  local ok, work, client = pcall(
    function()
      return commands[command](given),
        Client.new(
          given.url,
          options.check("connect", { name = given.name }, nil, import "executor").name or "default"
        )
    end
  )
  if not ok then
    quit(type(work) == "string" and 2 or 1, (tostring(work):gsub("^%[string.-%]:%d+: ", "")))
  end
  local has_worked, err = pcall(function()
    import "inspection"(client)
    work(client)
  end)
  if not has_worked then quit(1, tostring(err)) end
end
