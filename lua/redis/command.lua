-- `tidepool serve`, `tidepool status` and `tidepool queue`.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local Client, options = import "client", core.import "options"
local listing, printing = import "listing", import "printing"
local tidepool = require "tidepool"

local USAGE = [[
usage: tidepool serve [URL] --allow MODULE[,MODULE...] [options]
       tidepool status [URL] [--metrics|--json] [options]
       tidepool queue list [URL] [STATUS] [--json] [options]
       tidepool queue show [URL] ID [--json] [options]
       tidepool queue cancel [URL] ID... [options]
       tidepool queue pause|resume [URL] [options]
       tidepool queue retry [URL] ID...|--all [options]
       tidepool queue purge [URL] STATUS [options]
Runs the jobs of a Redis queue, shows it, or changes it. The URL may come from TIDEPOOL_REDIS_URL.

  --name NAME        the queue; "default" if not given, but status then shows all. serve takes several,
                     the most urgent first
  --ca, --cert, --key FILE   for rediss://: the authority, and the client's certificate and key
  --allow MODULES    the modules that jobs may name; may be repeated
  --lease SECS       how long a silent worker keeps its jobs; 30
  --max-workers N    most jobs at once; the number of processors
  --isolation KIND   "process", or "state" for threads; process
  --grace SECS       after SIGTERM or SIGINT, how long running jobs get before they are handed back; 30
]]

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
  status = { metrics = true, json = true },
  queue = { all = true, json = true },
}

---@param status integer
---@param message string
local function quit(status, message)
  io.stderr:write("tidepool: ", message, "\n", status == 2 and USAGE or "")
  os.exit(status)
end

---@param command string
---@param words string[]
---@param usual_url? string
---@return table
local function parse(command, words, usual_url)
  local given = { allow = {}, names = {} }
  while #words > 0 do
    local word = table.remove(words, 1)
    local flag, attached = word:match "^%-%-([%w-]+)=?(.*)"
    local convert = FLAGS[command][flag] or OF_ALL[flag]
    if word == "--" then
      table.move(words, 1, #words, #given + 1, given)
      break
    elseif flag == "help" or word == "-h" then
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
    elseif
      command == "queue"
      and (given.url or not (word:find "^redis[%a+]*://" or word:find "^unix://"))
    then
      given[#given + 1] = word
    else
      given.url = given.url and quit(2, command .. " takes one URL") or word
    end
  end
  given.url = given.url or usual_url or quit(2, command .. " needs a URL")
  given.has_name = given.names[1] ~= nil
  given.names[1] = given.names[1] or "default"
  if #given.names > (command == "queue" and 1 or 32) then
    quit(2, command .. " has too many --name")
  end
  return given
end

---@param given table
---@param name string
---@return tidepool.redis.Client
local function connect(given, name)
  return (
    Client.connect(given.url, { name = name, ca = given.ca, cert = given.cert, key = given.key })
  )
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

---@param given table
---@return fun(clients: tidepool.redis.Client[])
function commands.status(given)
  return function(clients)
    local names = given.has_name and given.names or listing.queues(clients[1])
    if #names == 0 and not (given.json or given.metrics) then
      print("no queue has been used at " .. clients[1].server.address.shown)
    end
    for place, name in ipairs(names) do
      clients[place] = given.has_name and clients[place] or connect(given, name)
      if given.metrics then
        clients[place]:stats()
      else
        printing.queue(clients[place], given.json)
      end
    end
    io.write(given.metrics and import "metrics"(clients) or "")
  end
end

---Each has the fewest and the most words that it takes, and its work.
---@type table<string, { [1]: integer, [2]: number, [3]: fun(client: tidepool.redis.Client, given: table) }>
local actions = {}

for action, setting in pairs { pause = 1, resume = "" } do
  actions[action] = {
    0,
    0,
    function(client)
      client:run("configure", {}, { "paused", setting })
      local stats, message =
        client:stats(), "%sd queue '%s', which has %d worker(s) and %d queued job(s)"
      print(message:format(action, core.label(client.name), stats.workers, stats.queued))
    end,
  }
end

actions.retry = {
  1,
  math.huge,
  function(client, given)
    local ids, count = given.all and client:call { "ZRANGE", client.keys.failed, 0, -1 } or given, 0
    for first = 1, #ids, 200 do
      count = count + client:retry(table.move(ids, first, math.min(first + 199, #ids), 1, {}))
    end
    print(("retried %d job(s)"):format(count))
    if count < #ids then quit(1, ("%d of those had not failed"):format(#ids - count)) end
  end,
}

actions.cancel = {
  1,
  math.huge,
  function(client, ids)
    local count = 0
    for _, id in ipairs(ids) do
      count = count + (client:cancel(id) and 1 or 0)
    end
    print(("cancelled %d job(s)"):format(count))
    if count < #ids then
      quit(1, ("%d of those had ended, or are not stored"):format(#ids - count))
    end
  end,
}

actions.purge = {
  1,
  1,
  function(client, given) print(("purged %d job(s)"):format(listing.purge(client, given[1]))) end,
}

actions.list = {
  0,
  1,
  function(client, given)
    for _, status in ipairs(given[1] and given or listing.STATUSES) do
      for _, task in ipairs(listing.tasks(client, status, math.huge)) do
        printing.line(task, given.json)
      end
    end
  end,
}

actions.show = {
  1,
  1,
  function(client, given)
    local task = listing.one(client, given[1])
    printing.job(
      task or quit(1, ("no job has the id '%s'"):format(core.label(given[1]))),
      given.json
    )
  end,
}

---@param given table
---@return fun(clients: tidepool.redis.Client[])
function commands.queue(given)
  local name = table.remove(given, 1)
  local fewest, most, work = table.unpack(actions[name] or { 1, 0 })
  if given.all then
    fewest, most = name == "retry" and 0 or 1, 0
  end
  if #given < fewest or #given > most then
    quit(2, "queue takes one of these actions, with its words")
  end
  return function(clients)
    local client = clients[1]
    if client:call { "EXISTS", client.keys.ready } == 0 then
      local message = "queue '%s' has never been used: `tidepool status` lists those that have"
      quit(1, message:format(core.label(client.name)))
    end
    work(client, given)
  end
end

---@param command "serve"|"status"|"queue"
---@param usual_url? string
---@return fun(...: string)
return function(command, usual_url)
  return function(...)
    local given = parse(command, { ... }, usual_url)
    local ok, err = pcall(function()
      local work, clients = commands[command](given), {}
      for place, name in ipairs(given.names) do
        clients[place] = connect(given, name)
      end
      given.has_begun = true
      work(clients)
    end)
    if ok then return end
    local is_misuse = type(err) == "string" and not given.has_begun
    quit(is_misuse and 2 or 1, (tostring(err):gsub("^%[string.-%]:%d+: ", "")))
  end
end
