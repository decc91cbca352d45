-- A job's outcome, between its stored bytes and futures or errors.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...

local MOST_VALUES = 100000

local outcomes = { encode = import "plain" }

---@param bytes string|false
---@return table? values with a field `n`
---@return string? problem
function outcomes.decode(bytes)
  local values, problem = native.decode(bytes or "")
  if values and values.n > MOST_VALUES then return nil, "it has more than 100,000 values" end
  return values, problem
end

---@param bytes string|false
---@return string kind, string message, string? traceback, any value, integer? index
local function decode_failure(bytes)
  local fields, problem = outcomes.decode(bytes)
  if not fields or type(fields[1]) ~= "string" or type(fields[2]) ~= "string" then
    return "transfer", "the job's stored error cannot be read: " .. (problem or "it has no kind")
  end
  if fields[1] == "input" then -- the message is that input's own stored error
    local kind, message, traceback, value = decode_failure(fields[2])
    return kind, message, traceback, value, math.tointeger(fields[5])
  end
  local traceback = type(fields[3]) == "string" and fields[3] or nil
  return fields[1],
    fields[2],
    traceback,
    fields[4],
    math.type(fields[5]) == "integer" and fields[5] or nil
end

---@param bytes string|false
---@return tidepool.Error
function outcomes.to_error(bytes)
  local kind, message, traceback, value, index = decode_failure(bytes)
  local err = core.make_error(kind, message)
  err.traceback, err.value, err.index = traceback or "stack traceback:", value, index
  return err
end

---@param future tidepool.Future
---@param state string
---@param bytes string|false
---@return boolean is_over
function outcomes.resolve(future, state, bytes)
  if state == "done" then
    local values, problem = outcomes.decode(bytes)
    if values then
      core.succeed(future, table.unpack(values, 1, values.n))
    else
      core.fail(future, "transfer", "the job's stored result cannot be read: " .. problem)
    end
  elseif state == "failed" then
    core.fail(future, decode_failure(bytes))
  elseif state == "cancelled" then
    core.abandon(future)
  else
    return false
  end
  return true
end

---@param future tidepool.Future
---@param id string
function outcomes.fail_as_gone(future, id)
  local message = "the server no longer has job '%s': "
    .. "it has expired, which a longer keep_results prevents, or the server lost it"
  core.fail(future, "unavailable", message:format(core.label(id)))
end

---@param err { kind: string, message: string, traceback: string?, value: any }
---@param index? integer for a run of a reduce
---@return string
function outcomes.encode_failure(err, index)
  local message, traceback = err.message:sub(1, 1 << 20), err.traceback
  if index then
    return native.encode(err.kind, message, traceback, err.value, index)
      or native.encode(err.kind, message, traceback, nil, index) --[[@as string]]
  end
  return native.encode(err.kind, message, traceback, err.value)
    or native.encode(err.kind, message, traceback) --[[@as string]]
end

---@param what string "argument" or "result"
---@param bytes? string
---@param place? integer
---@param problem? string
---@param cause? string
---@return string
function outcomes.check_encoded(what, bytes, place, problem, cause)
  if bytes then return bytes end
  local message = "%s %d cannot be stored: it is, or holds, %s. "
    .. "A job takes and gives only plain data: send what it is made from"
  if cause == "size" then
    message = "%s %d cannot be stored: it is %s. Put it in a file, and send that file's name"
  end
  error(core.make_error("transfer", message:format(what, place, problem)))
end

outcomes.RETRIED = { error = true, timeout = true, crashed = true, unavailable = true }

local STORED = "name timeout memory_limit retries retry_delay max_retry_delay retry_jitter"

---Those of the options that are stored with a job.
---@param options table
---@return table
function outcomes.stored_options(options)
  local stored = {}
  for name in STORED:gmatch "%S+" do
    stored[name] = options[name]
  end
  return stored
end

return outcomes
