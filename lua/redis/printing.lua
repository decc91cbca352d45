-- What `tidepool status` and `tidepool queue` print, for people or as JSON.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local json, listing, label = import "json", import "listing", core.label

local LATEST_FAILURES = 10

local printing = {}

---@param values? table with a field `n`
---@return table?
local function as_list(values)
  local list = {}
  for place = 1, values and values.n or 0 do
    local value = assert(values)[place]
    list[place] = value == nil and print or value -- a function is written as null
  end
  return values and list
end

---@param task table as listing.lua gives it
---@return table
local function as_data(task)
  local err = task.error
  task.arguments, task.results = as_list(task.arguments), as_list(task.results)
  task.error = err and { kind = err.kind, message = err.message, value = err.value }
  return task
end

---@param task table
---@param is_json? boolean
function printing.line(task, is_json)
  if is_json then return print(json(as_data(task))) end
  local err = task.error
  local detail = err and ("%s: %s"):format(label(err.kind), label(err.message))
    or ("%.1f s"):format(task.elapsed) .. (task.worker and " on " .. task.worker or "")
  local has_time = task.status ~= "done" and task.status ~= "cancelled"
  print(
    ("%s %s  %s%s"):format(
      task.status,
      label(task.id),
      label(task.name),
      has_time and "  " .. detail or ""
    )
  )
end

---@param task table
---@param is_json? boolean
function printing.job(task, is_json)
  if is_json then return printing.line(task, true) end
  printing.line(task)
  local data = as_data(task)
  for field in ("id attempt arguments results error"):gmatch "%S+" do
    if data[field] then print(("  %-10s %s"):format(field, json(data[field]))) end
  end
  if task.traceback then print((task.traceback:gsub("[^%C\n\t]", "?"))) end
end

---@param client tidepool.redis.Client
---@param is_json? boolean
function printing.queue(client, is_json)
  local stats, consumers = client:stats()
  local rate, is_paused = client:settings()
  local running, failures = listing.tasks(client, "running", math.huge), {}
  local latest = client:call { "ZRANGE", client.keys.failed, 0, LATEST_FAILURES - 1, "REV" }
  for _, id in ipairs(latest) do
    failures[#failures + 1] = listing.one(client, id)
  end
  if is_json then
    for place, task in ipairs(running) do
      running[place] =
        { id = task.id, name = task.name, elapsed = task.elapsed, worker = task.worker }
    end
    local all = stats --[[@as table]]
    all.name, all.rate, all.paused, all.running = client.name, rate, is_paused, running
    return print(json(all))
  end
  print(("queue '%s' at %s"):format(label(client.name), client.server.address.shown))
  for _, name in ipairs(client.STATS) do
    print(("  %-10s %d"):format(name, stats[name]))
  end
  print(("  %-10s %.1f s"):format("oldest", stats.oldest))
  io.write(rate and ("  %-10s %g\n"):format("rate", rate) or "", is_paused and "  paused\n" or "")
  for _, consumer in ipairs(consumers) do
    print("worker " .. import("lease").shown_name(consumer))
  end
  for _, task in ipairs(table.move(failures, 1, #failures, #running + 1, running)) do
    printing.line(task)
  end
end

return printing
