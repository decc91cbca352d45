-- Stores jobs on the server, and gives their futures.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local outcomes = import "outcomes"

local A_DAY, LONGEST = 86400, 1e12 -- seconds
local MAP_PATIENCE, RETRY_AFTER = 60, 0.1 -- seconds; a failover may take half a minute
local LONGEST_KEY, HIGHEST_PRIORITY = 1 << 16, 1 << 53

---@class tidepool.redis.Submission
---@field name string of the function
---@field retry_if? string
---@field delay? number
---@field kind? "item"|"run"|"batch"
---@field period? number
---@field inputs? string[] their ids
---@field restarts? boolean a stored job with its id is replaced if it has failed

---What differs between one submitter's calls.
---@class tidepool.redis.Particulars
---@field key? any
---@field index? integer in its map, of the first job
---@field failure? string of an item in its batch

---@param seconds number
---@return integer
local function milliseconds(seconds) return math.ceil(math.min(seconds, LONGEST) * 1000) end

---@param key any
---@return string?
local function stored_key(key)
  if type(key) == "number" then return "n" .. (math.tointeger(key) or ("%a"):format(key)) end
  if type(key) == "string" and #key > LONGEST_KEY then
    core.raise_at_caller "on a queue, option 'key' may have up to 65,536 bytes"
  end
  return type(key) == "string" and "s" .. key or nil
end

---What a job has beside its usual fields.
---@param settings table
---@param submission tidepool.redis.Submission
---@param particulars tidepool.redis.Particulars
---@return string[]
local function further_fields(settings, submission, particulars)
  local period, inputs, list = submission.period, #(submission.inputs or ""), {}
  local priority = math.tointeger(settings.priority or 0)
  if priority > HIGHEST_PRIORITY or priority < -HIGHEST_PRIORITY then
    core.raise_at_caller "on a queue, option 'priority' must be between -2^53 and 2^53"
  end
  for name, value in pairs {
    key = stored_key(particulars.key or settings.key),
    priority = priority ~= 0 and priority or nil,
    period = period and milliseconds(period),
    keep_going = period and settings.keep_going and 1 or nil,
    fixed_delay = period and settings.fixed_delay and 1 or nil,
    inputs = inputs > 0 and inputs or nil,
    waits = inputs > 0 and inputs or nil,
    failure = particulars.failure,
  } do
    list[#list + 1], list[#list + 2] = name, tostring(value)
  end
  return list
end

---Acts on what the script has said of ids that it could not use. True if it is to run again.
---@param client tidepool.redis.Client
---@param ids string[]
---@param arguments (string|number)[]
---@param found table
---@return boolean
local function must_repeat(client, ids, arguments, found)
  local is_due = false
  for place, job in ipairs(found) do
    local state, at = type(job) == "table" and job[1], #arguments - #ids + place
    if state == "needed" then
      client:pass_on_inputs()
    elseif state == "other" and job[3] and native.sort_keys(job[3]) == arguments[at] then
      arguments[at] = job[3]
    elseif state == "other" then
      local message =
        "the id '%s' stands for a call of %s%s: use another id, or forget that job first"
      local difference = job[2] == arguments[2] and " with other arguments or inputs" or ""
      error(
        core.make_error(
          "rejected",
          message:format(core.label(ids[place]), core.label(job[2]), difference)
        )
      )
    end
    is_due = is_due or state == "needed" or state == "other"
  end
  return is_due
end

---A map that is under way would lose its results by raising, so it waits for a server that is away.
---@param client tidepool.redis.Client
---@param write fun(sequel: table?): any, string?
---@param patience number
---@return table?, string?
local function store(client, write, patience)
  local deadline = core.now() + patience
  while true do
    local found, reason = client.durability:store(write)
    if found or core.now() >= deadline or (reason or ""):find "^OOM" then return found, reason end
    native.await(RETRY_AFTER)
  end
end

---@param client tidepool.redis.Client
---@param settings table
---@param submission tidepool.redis.Submission
---@return fun(ids: string[], encoded: string[], particulars: tidepool.redis.Particulars): tidepool.Future[]
return function(client, settings, submission)
  local stored, kind = outcomes.stored_options(settings), submission.kind
  stored.is_item, stored.kind = kind == "item" or nil, kind ~= "item" and kind or nil
  stored.retry_if = submission.retry_if
  if kind == "batch" then
    stored.retries, stored.retry_if = nil, nil -- each item has its own
  end
  local keep, encoded_options = settings.keep_results or A_DAY, native.encode(stored)
  local usual_fields = further_fields(settings, submission, {})
  local inputs = settings.id and native.encode(submission.inputs or {}) or ""
  return function(ids, encoded, particulars)
    local arguments = {
      client.watch.client,
      submission.name,
      encoded_options,
      keep < LONGEST and milliseconds(keep) or "",
      milliseconds(submission.delay or 0),
      inputs,
      submission.restarts and 1 or "",
      particulars.index or "",
    }
    local fields = (particulars.key or particulars.failure)
        and further_fields(settings, submission, particulars)
      or usual_fields
    arguments[#arguments + 1] = #fields
    local first = #table.move(fields, 1, #fields, #arguments + 1, arguments) + 1
    for place, bytes in ipairs(encoded) do
      arguments[first + place - 1] = settings.id and native.sort_keys(bytes) or bytes
    end
    local function write(sequel)
      while true do
        local found, reason =
          client.server:try_script("submit", client.keys:with(ids), arguments, sequel)
        if not (found and settings.id and must_repeat(client, ids, arguments, found)) then
          return found, reason
        end
      end
    end
    local is_under_way = (particulars.index or 1) > 1 or particulars.failure
    return client:follow(
      settings.name or submission.name,
      ids,
      function() return store(client, write, is_under_way and MAP_PATIENCE or 0) end,
      settings.id and "named" or "fresh"
    )
  end
end
