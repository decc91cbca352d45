-- Waiting for several futures, at a constant cost for each.
---@type tidepool.Core
local core = ...

---Checks the whole list first, and returns a copy that the caller cannot change under us.
---@param caller string
---@param futures any
---@return tidepool.Future[]
local function check_futures(caller, futures)
  if type(futures) ~= "table" then
    core.raise_at_caller(("%s takes a list of futures (got %s)"):format(caller, type(futures)))
  end
  local list, count = {}, 0
  for key, future in pairs(futures) do
    if not core.is_future(future) then
      core.raise_at_caller(
        ("%s takes a list of futures, but [%s] is a %s"):format(caller, key, type(future))
      )
    end
    count = count + 1
    list[count] = futures[count]
    if not list[count] then
      core.raise_at_caller(
        ("%s takes a list of futures, with no holes or other keys"):format(caller)
      )
    end
  end
  return list
end

---The newest first, or a worker would start each as the one before it is cancelled. A queue's job is
---stored work, which only another's success makes needless.
---@param futures tidepool.Future[]
---@param are_needless boolean
local function cancel_all(futures, are_needless)
  for index = #futures, 1, -1 do
    local future = futures[index]
    if not future:id() then
      future:cancel()
    elseif are_needless then
      are_needless = pcall(future.cancel, future) -- a server that is away must not cost the result
    end
  end
end

---Iterates over the futures as they finish. Those of `all` and `any`, which give a `decider`, count
---as read, and are cancelled when the loop is left.
---@param futures tidepool.Future[]
---@param timeout? number
---@param decider? "success"|"failure"
---@return fun(): tidepool.Future?, integer?
---@return nil, nil, table
local function finishing(futures, timeout, decider)
  local deadline, left, inbox = core.deadline(timeout), #futures, core.inbox(decider)
  for index, future in ipairs(futures) do
    if decider then core.mark_read(future) end
    inbox:add(future, index)
  end

  local first, has_come = 1, {}
  local function take()
    while has_come[first] do
      first = first + 1
    end
    -- `all` needs each in turn, so a circle through any of them is found in the end.
    local needs_first = not timeout and (decider == "failure" or left == 1)
    local _ <close> = needs_first and core.note_wait(futures[first]) or nil
    local index = inbox:take(deadline)
    return index
  end

  local function step()
    if left == 0 then return end
    local index = take()
    if not index then
      local message = "%d of %d futures have not finished after %s s"
      core.raise_pending(message:format(left, #futures, timeout))
    end
    left, has_come[index] = left - 1, true
    return futures[index], index
  end

  local function close(_, err)
    inbox:close()
    if decider and left > 0 then cancel_all(futures, decider == "success" and not err) end
  end

  return step, nil, nil, setmetatable({}, { __close = close })
end

---Only one error can be raised, so it tells of the others.
---@param futures tidepool.Future[]
---@param err table
---@param index integer
local function raise_with_others(futures, err, index)
  local count, next_error = 0, nil
  for place, future in ipairs(futures) do
    if place ~= index and future:wait(0) and future:status() == "failed" then
      count, next_error = count + 1, next_error or select(2, future:result())
    end
  end
  if next_error then
    local others = count == 1 and "1 other has failed too"
      or count .. " others have failed too, the next"
    err.message = ("%s (%s: %s)"):format(err.message, others, next_error)
  end
  err.index = index
  error(err)
end

local combinators = { check_futures = check_futures }

---@param futures tidepool.Future[]
---@param timeout? number
---@return any[]
function combinators.all(futures, timeout)
  futures = check_futures("tidepool.all", futures)
  local results, failed = {}, nil
  for future, index in finishing(futures, timeout, "failure") do
    local ok, value = future:result()
    results[index] = value
    if not ok then
      failed = index
      break
    end
  end
  if failed then raise_with_others(futures, results[failed], failed) end
  return results
end

---@param futures tidepool.Future[]
---@param timeout? number
---@return any ...
function combinators.any(futures, timeout)
  futures = check_futures("tidepool.any", futures)
  if #futures == 0 then core.raise_at_caller "tidepool.any takes at least one future" end
  local first_error, failed
  for future, index in finishing(futures, timeout, "success") do
    local outcome = table.pack(future:result())
    if outcome[1] then return table.unpack(outcome, 2, outcome.n) end
    first_error, failed = first_error or outcome[2], failed or index
  end
  raise_with_others(futures, first_error, failed)
end

---@param futures tidepool.Future[]
---@param timeout? number
---@return fun(): tidepool.Future?, integer?
---@return nil, nil, table
function combinators.as_completed(futures, timeout)
  return finishing(check_futures("tidepool.as_completed", futures), timeout)
end

---For an inline `when`. Gives false once one has not succeeded, or true and their first results.
---@param futures tidepool.Future[]
---@return boolean, any ...
function combinators.first_results(futures)
  local results = {}
  for future, index in finishing(futures) do
    if future:status() ~= "done" then return false end
    results[index] = future:get()
  end
  return true, table.unpack(results, 1, #futures)
end

return combinators
