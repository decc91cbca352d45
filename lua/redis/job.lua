-- One job on a consumer: from its stored fields to a task, and from that task's outcome to a report.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local options, outcomes = core.import "options", import "outcomes"

---@class tidepool.redis.Job
---@field id string
---@field entry string
---@field future? tidepool.Future
---@field settings table
---@field size? integer of a batch
---@field retries_used integer
---@field started_at number
---@field name string of its function
---@field losses integer of consumers
---@field stored { arguments: string, options: string, input_count: integer, inputs: string[], failure: string|false }
---@field index integer in its map, or 0
---@field ask? fun(err: table) starts the task of its retry_if
---@field doubted? table the error that retry_if is being asked about
---@field action? "done"|"failed"|"retry"|"release"|"decline"|"defer"
---@field failure? { kind: string, message: string }
---@field detail? string|integer the outcome, or a delay in milliseconds

local job = {}

---@param id string
---@param entry string
---@param fields table from the script `claim`
---@return tidepool.redis.Job
function job.new(id, entry, fields)
  local name, arguments, stored_options, retries_used, losses, input_count, index, failure =
    table.unpack(fields)
  return {
    id = id,
    entry = entry,
    name = name,
    retries_used = retries_used,
    losses = losses,
    index = math.tointeger(tonumber(index or 0)) or 0,
    started_at = core.now(),
    settings = {},
    stored = {
      arguments = arguments,
      options = stored_options,
      input_count = input_count,
      failure = failure,
      inputs = {},
    },
  }
end

---For a job of `when`. There may be too many for one reply.
---@param self tidepool.redis.Job
---@param client tidepool.redis.Client
function job.read_inputs(self, client)
  local inputs, count = self.stored.inputs, math.min(self.stored.input_count, 100000)
  while #inputs < count do
    local words = { "HMGET", client.keys:job(self.id) }
    for position = #inputs + 1, math.min(#inputs + 1000, count) do
      words[#words + 1] = "input:" .. position
    end
    table.move(client.server:check(client.server:try(words)), 1, #words - 2, #inputs + 1, inputs)
  end
end

---@param kind string
---@param message string
---@param ... any
local function refuse(kind, message, ...) error(core.make_error(kind, message:format(...))) end

---@param self tidepool.redis.Job
---@param err { kind: string, message: string }
local function fail(self, err)
  local index = self.settings and self.settings.kind == "run" and rawget(err, "index") or nil
  self.action, self.detail, self.failure = "failed", outcomes.encode_failure(err, index), err
end

---@param self tidepool.redis.Job
---@return integer milliseconds
local function retry_delay(self)
  local settings = self.settings
  local doubled = (settings.retry_delay or 0) * 2.0 ^ math.min(self.retries_used, 100)
  local seconds = math.min(doubled, settings.max_retry_delay or math.huge, 1e12)
  return math.ceil(1000 * seconds * (1 - (settings.retry_jitter or 0) * math.random()))
end

---Another consumer may have the module or the function, as in the middle of a deploy. If none has, a job
---that is deferred uses a retry, and one that is declined fails.
---@param self tidepool.redis.Job
---@param err { kind: string, message: string }
local function decline(self, err)
  if self.retries_used < (self.settings.retries or 0) and not self.settings.retry_if then
    self.action, self.detail = "defer", retry_delay(self)
  else
    fail(self, err)
    self.action = "decline"
  end
end

---Ctrl-C is meant for the consumer, and not for the job at hand.
---@param err any
local function raise_if_interrupt(err)
  if core.is_interruption(err) then error(err, 0) end
end

---Most jobs of a queue have the same options, so the last that were read are kept.
---@param pool tidepool.Pool
---@return fun(bytes: string): table, userdata?
local function options_reader(pool)
  local last_bytes, settings, request
  return function(bytes)
    if bytes ~= last_bytes then
      local list, problem = outcomes.decode(bytes)
      local stored = list and (list[1] or {})
      if type(stored) ~= "table" then
        refuse("transfer", "the job's options cannot be read: %s", problem or "they are not a map")
      end
      ---@cast stored table
      local known = outcomes.stored_options(stored)
      settings = options.check("queue:with", known, nil, import "executor")
      settings.is_item, settings.kind, settings.retry_if =
        stored.is_item, stored.kind, stored.retry_if
      -- The queue does the retries, so that they outlive this consumer.
      local own = {
        name = known.name,
        timeout = known.timeout,
        memory_limit = known.memory_limit,
        retries = 0,
      }
      last_bytes, request = bytes, core.request(pool, own)
    end
    return settings, request
  end
end

---@param self tidepool.redis.Job
---@return table values with a field `n`
local function arguments_of(self)
  local stored, all = self.stored, {}
  local values, problem = outcomes.decode(stored.arguments)
  if not values then refuse("transfer", "the job's arguments cannot be read: %s", problem) end
  ---@cast values table
  if #stored.inputs == 0 then return values end
  for position, bytes in ipairs(stored.inputs) do
    all[position] = (outcomes.decode(bytes) or refuse(
      "transfer",
      "input %d has no result: forget it, and submit it again",
      position
    ))[1]
  end
  all.n = #stored.inputs + values.n
  return table.move(values, 1, values.n, #stored.inputs + 1, all)
end

---@param self tidepool.redis.Job
---@param err table
local function retry_if_wanted(self, err)
  self.doubted = self.ask and err
  if not self.ask then
    self.action, self.detail = "retry", retry_delay(self)
  elseif not pcall(self.ask, err) then
    fail(self, err)
  end
end

---Gives a function that starts a job, or else gives it its report. An item that has failed in its
---batch comes with that failure as its first attempt.
---@param pool tidepool.Pool
---@param allow string[]
---@return fun(self: tidepool.redis.Job)
function job.starter(pool, allow)
  local read_options, is_allowed = options_reader(pool), {}
  for _, module in ipairs(allow) do
    is_allowed[module] = true
  end

  local function submit(self, request, kind, name, ...)
    local module, field = name:match "^(.+)%.([^.\0]+)$"
    if not is_allowed[module] then
      local message = "the job's function '%s' is not in a module that this worker allows"
      refuse("rejected", message, core.label(name))
    end
    self.future = core.submit_by_name(
      pool,
      request,
      kind,
      self.id,
      self.retries_used,
      self.index,
      module,
      field,
      ...
    )
  end

  local function start(self)
    local values = arguments_of(self)
    local request
    self.settings, request = read_options(self.stored.options)
    local kind, retry_if = self.settings.kind, self.settings.retry_if
    self.size = kind == "batch" and #values[2] or nil
    self.ask = retry_if and function(err) submit(self, request, nil, retry_if, err) end
    if self.stored.failure then
      return retry_if_wanted(self, outcomes.to_error(self.stored.failure))
    end
    submit(self, request, kind, self.name, table.unpack(values, 1, values.n))
  end

  return function(self)
    local ok, err = pcall(start, self)
    if ok then return end
    raise_if_interrupt(err)
    if not core.is_open(pool) then
      self.action, self.detail = "release", 0
      return
    end
    local failure = type(err) == "table" and err
      or { kind = "transfer", message = "the job is malformed: " .. err }
    local report = failure.kind == "rejected" and decline or fail
    report(self, { kind = failure.kind, message = failure.message })
  end
end

---@param self tidepool.redis.Job
---@param ok boolean
---@param ... any
---@return string? bytes
---@return table? err
local function encode_results(self, ok, ...)
  local first, reason = ...
  if not ok then return nil, first end
  if self.settings.is_item and first == nil and reason ~= nil then
    local message = type(reason) == "table" and rawget(reason, "message") or reason
    -- A job's __tostring must not run in the loop that renews the lease.
    if type(message) == "table" or type(message) == "userdata" then
      message = ("(error object is a %s value)"):format(type(message))
    end
    return nil, { kind = "error", message = tostring(message), value = reason }
  end
  local bytes, place, problem, cause
  if self.settings.is_item then
    bytes, place, problem, cause = outcomes.encode(first)
  else
    bytes, place, problem, cause = outcomes.encode(...)
  end
  return bytes,
    not bytes and select(2, pcall(outcomes.check_encoded, "result", nil, place, problem, cause))
      or nil
end

---A batch's outcome is the seconds that it took, and a list. That has each item's result in a list of
---its own, or its stored error, and stops at the first item that is to be submitted again.
---@param self tidepool.redis.Job
---@param future tidepool.Future
---@return string? bytes
---@return table? err
local function encode_batch(self, future)
  local count, seconds = core.finished_items(future)
  local has_ended, batch_error = future:result()
  if count == 0 or future:status() == "cancelled" then return nil, batch_error end
  local list = {}
  for place = 1, count do
    local ok, value = core.item_result(future, place)
    list[place] = ok and { value } or outcomes.encode_failure(value)
  end
  for place = count + 1, has_ended and 0 or self.size do
    list[place] = place == count + 1 and outcomes.encode_failure(batch_error) or list[place - 1]
  end
  local bytes = outcomes.encode(seconds, list)
  if bytes then return bytes end
  -- Something cannot be stored, so each result is tried by itself, with its share of the room.
  for place, result in ipairs(list) do
    local alone, _, problem, cause = outcomes.encode(nil, { result })
    if type(result) == "table" and (not alone or #alone > native.most_bytes // #list - 256) then
      problem = problem or "past its share of a batch's 16 MiB: use a smaller batch"
      local err =
        select(2, pcall(outcomes.check_encoded, "result", nil, 1, problem, cause or "size"))
      list[place] = outcomes.encode_failure { kind = "transfer", message = tostring(err) }
    end
  end
  return outcomes.check_encoded("result", outcomes.encode(seconds, list))
end

---For a job whose task has ended. It gets an action, or the task of its retry_if. One that was cancelled
---here is handed back.
---@param self tidepool.redis.Job
function job.conclude(self)
  local future = self.future --[[@as tidepool.Future]]
  if self.doubted and future:status() ~= "cancelled" then
    local has_answered, is_wanted = future:result()
    self.ask = nil
    return (has_answered and is_wanted and retry_if_wanted or fail)(self, self.doubted)
  end
  local ok, bytes, err = pcall(function()
    if self.settings.kind == "batch" then return encode_batch(self, future) end
    return encode_results(self, future:result())
  end)
  if not ok then
    raise_if_interrupt(bytes)
    local reason = type(bytes) == "table" and rawget(bytes, "message") or bytes
    local message = "the job's results cannot be stored: "
    err = { kind = "transfer", message = message .. (type(reason) == "string" and reason or "?") }
  end
  if not err then
    self.action, self.detail = "done", bytes
  elseif future:status() == "cancelled" then
    self.action, self.detail = "release", 0
  elseif core.could_not_begin(future) then
    decline(self, err)
  elseif outcomes.RETRIED[err.kind] and self.retries_used < (self.settings.retries or 0) then
    retry_if_wanted(self, err)
  else
    fail(self, err)
  end
end

return job
