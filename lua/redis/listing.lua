-- A queue's jobs by their status: queue:tasks and queue:purge.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local outcomes = import "outcomes"

local PAGE = 200

local listing = { STATUSES = { "running", "queued", "scheduled", "failed", "done", "cancelled" } }

---@param status any
local function check_status(status)
  for _, known in ipairs(listing.STATUSES) do
    if status == known then return end
  end
  local message = "the status must be one of %s (got %s)"
  core.raise_at_caller(
    message:format(table.concat(listing.STATUSES, ", "), core.label(tostring(status)))
  )
end

---Gives the ids of all the queue's jobs, some at a time.
---@param client tidepool.redis.Client
---@return fun(): string[]?
local function pages_of_ids(client)
  local prefix, cursor = client.keys:job "", nil
  local pattern = prefix:gsub("[%[%]*?\\]", "\\%0") .. "*"
  return function()
    if cursor == "0" then return nil end
    local reply = client:call { "SCAN", cursor or 0, "MATCH", pattern, "COUNT", PAGE }
    local ids = {}
    for place, key in ipairs(reply[2]) do
      ids[place] = key:sub(#prefix + 1)
    end
    cursor = reply[1]
    return ids
  end
end

---Enough ids to hold the `limit` oldest jobs with that status, and perhaps others.
---@param client tidepool.redis.Client
---@param status string
---@param limit integer
---@return string[]
local function candidates(client, status, limit)
  local ids, prefix = {}, client.keys.prefix
  local function add_from_set(name, pattern)
    for _, member in ipairs(client:call { "ZRANGE", prefix .. name, 0, limit - 1 }) do
      ids[#ids + 1] = pattern and member:match(pattern) or member
    end
  end
  local function add_from_stream(name, count)
    for _, item in ipairs(client:call { "XRANGE", prefix .. name, "-", "+", "COUNT", count }) do
      ids[#ids + 1] = item[2][1] == "job" and item[2][2] or nil
    end
  end
  if status == "failed" or status == "scheduled" then
    add_from_set(status == "failed" and "failed" or "delayed")
  elseif status == "running" or status == "queued" then
    local active = client:stats().active -- their entries come first
    add_from_stream("ready", active + 1 + (status == "queued" and limit or 0))
    add_from_stream("taken", active + 1)
    add_from_set("ranked", ":(.*)")
    for _, turn in ipairs(client:call { "ZRANGE", prefix .. "held", 0, limit - 1 }) do
      local length, after = turn:match "^(%d+):()"
      ids[#ids + 1] = turn:match("^:%d+:[^:]*:(.*)", after + length)
    end
  else
    for page in pages_of_ids(client) do
      for place, job in ipairs(client:run("describe", page)) do
        ids[#ids + 1] = job and job[1] == status and page[place] or nil
      end
      if #ids >= limit then break end
    end
  end
  return ids
end

---@param id string
---@param fields table from the script `describe`
---@return table
local function describe(id, fields)
  local status, name, arguments, options, retries_used, consumer, outcome, elapsed =
    table.unpack(fields)
  local settings = (outcomes.decode(options) or {})[1]
  local err = status == "failed" and outcomes.to_error(outcome) or nil
  return {
    id = id,
    name = type(settings) == "table" and settings.name or name or id,
    status = status,
    attempt = (math.tointeger(tonumber(retries_used or 0)) or 0) + 1,
    elapsed = math.max(tonumber(elapsed) or 0, 0) / 1000,
    arguments = outcomes.decode(arguments),
    worker = status == "running" and consumer and import("lease").shown_name(consumer) or nil,
    error = err,
    traceback = err and err.traceback,
  }
end

---@param client tidepool.redis.Client
---@param id string
---@return table? task as `tasks` gives it, with its `results`
function listing.one(client, id)
  local fields = client:run("describe", { id })[1]
  local task = fields and describe(id, fields) or nil
  if task and task.status == "done" then task.results = outcomes.decode(fields[7]) end
  return task
end

---Every queue that has been used has a stream.
---@param client tidepool.redis.Client
---@return string[]
function listing.queues(client)
  local route, home, found, names = import "route", client.server, {}, {}
  client:run("check", {})
  local nodes = home.is_cluster
    and route.learn_cluster(home.address, assert(home.socket), assert(home.node), home.patience)
  for _, node in ipairs(nodes or { home.node }) do
    local server <close>, cursor = import("server").new(home.address), "0"
    server.node = node
    repeat
      local reply = server:check(
        server:try { "SCAN", cursor, "MATCH", "tidepool:{*}:ready", "COUNT", 10 * PAGE }
      )
      for _, key in ipairs(reply[2]) do
        local name = import("keys").name_in(key)
        if name and not found[name] then
          names[#names + 1], found[name] = name, true
        end
      end
      cursor = reply[1]
    until cursor == "0"
  end
  table.sort(names)
  return names
end

---@param client tidepool.redis.Client
---@param status? string
---@param limit? number
---@return table[]
function listing.tasks(client, status, limit)
  status, limit = status or "running", limit or 100
  check_status(status)
  if type(limit) ~= "number" or limit ~= limit or limit < 0 then
    core.raise_at_caller "the limit must be a number, 0 or more"
  end
  limit = math.floor(math.min(limit, 1e9))
  local ids, list, order = limit > 0 and candidates(client, status, limit) or {}, {}, {}
  for first = 1, #ids, PAGE do
    local page = table.move(ids, first, math.min(first + PAGE - 1, #ids), 1, {})
    for place, fields in ipairs(client:run("describe", page)) do
      if fields and fields[1] == status and not order[page[place]] then
        list[#list + 1] = describe(page[place], fields)
        order[page[place]] = #list
      end
    end
  end
  table.sort(list, function(one, other)
    if one.elapsed ~= other.elapsed then return one.elapsed > other.elapsed end
    return order[one.id] < order[other.id]
  end)
  return table.move(list, 1, math.min(#list, limit), 1, {})
end

---@param client tidepool.redis.Client
---@param status string
---@return integer
function listing.purge(client, status)
  check_status(status)
  if status == "running" then core.raise_at_caller "running jobs cannot be purged: cancel them" end
  local count = 0
  for ids in pages_of_ids(client) do
    count = count + client:delete(ids, status)
  end
  return count
end

return listing
