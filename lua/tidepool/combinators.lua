-- Waiting for several futures, at a constant cost for each.
---@type tidepool.Core
local core = ...

---Checks the whole list first, and returns a copy that the caller cannot change under us.
---@param caller string
---@param futures any
---@return tidepool.Future[]
local function check_futures(caller, futures)
  if type(futures) ~= "table" then
    core.complain(("%s takes a list of futures (got %s)"):format(caller, type(futures)))
  end
  local list, count = {}, 0
  for key, future in pairs(futures) do
    if not core.is_future(future) then
      core.complain(
        ("%s takes a list of futures, but [%s] is a %s"):format(caller, key, type(future))
      )
    end
    count = count + 1
    list[count] = futures[count]
    if not list[count] then
      core.complain(("%s takes a list of futures, with no holes or other keys"):format(caller))
    end
  end
  return list
end

---@param futures tidepool.Future[]
---@param decider? "success"|"failure"
---@return tidepool.Collector
local function collect(futures, decider)
  local inbox = core.inbox(decider)
  for index, future in ipairs(futures) do
    if decider then core.mark_read(future) end
    inbox:add(future, index)
  end
  return inbox
end

---The last first, or the pool would start each as the one before it is cancelled.
---@param futures tidepool.Future[]
local function cancel_all(futures)
  for index = #futures, 1, -1 do
    futures[index]:cancel()
  end
end

---@param left integer
---@param futures tidepool.Future[]
---@param timeout? number
local function raise_pending(left, futures, timeout)
  core.raise_pending(
    ("%d of %d futures have not finished after %s s"):format(left, #futures, timeout)
  )
end

local combinators = {}

---@param futures tidepool.Future[]
---@param timeout? number
---@return any[]
function combinators.all(futures, timeout)
  futures = check_futures("tidepool.all", futures)
  local deadline = core.deadline(timeout)
  local inbox <close> = collect(futures, "failure")
  local results = {}
  for left = #futures, 1, -1 do
    local index = inbox:take(deadline)
    if not index then
      cancel_all(futures)
      return raise_pending(left, futures, timeout)
    end
    local ok, value = futures[index]:result()
    if not ok then
      cancel_all(futures)
      value.index = index
      error(value)
    end
    results[index] = value
  end
  return results
end

---@param futures tidepool.Future[]
---@param timeout? number
---@return any ...
function combinators.any(futures, timeout)
  futures = check_futures("tidepool.any", futures)
  if #futures == 0 then core.complain "tidepool.any takes at least one future" end
  local deadline = core.deadline(timeout)
  local inbox <close> = collect(futures, "success")
  local first_error
  for left = #futures, 1, -1 do
    local index = inbox:take(deadline)
    if not index then
      cancel_all(futures)
      return raise_pending(left, futures, timeout)
    end
    local outcome = table.pack(futures[index]:result())
    if outcome[1] then
      cancel_all(futures)
      return table.unpack(outcome, 2, outcome.n)
    end
    outcome[2].index = index
    first_error = first_error or outcome[2]
  end
  error(first_error)
end

---@param futures tidepool.Future[]
---@param timeout? number
---@return fun(): tidepool.Future?, integer?
---@return nil, nil, tidepool.Collector
function combinators.as_completed(futures, timeout)
  futures = check_futures("tidepool.as_completed", futures)
  local deadline, left = core.deadline(timeout), #futures
  local inbox = collect(futures)
  local function step()
    if left == 0 then return end
    local index = inbox:take(deadline)
    if not index then return raise_pending(left, futures, timeout) end
    left = left - 1
    return futures[index], index
  end
  return step, nil, nil, inbox
end

return combinators
