-- pool:map and pool:imap: a window of items in flight, each a task of its own.
---@type tidepool.Core
local core = ...
local open_items = core.import "items"

local DEFAULT_WINDOW = 512

---By default never more than the pool can hold, so that a map does not overflow it by itself.
---@param view tidepool.ViewFields
---@return number window
---@return number workers
local function window_of(view)
  local workers, queue_limit = core.capacity(view.pool)
  local ample = workers == math.huge and DEFAULT_WINDOW or math.max(DEFAULT_WINDOW, 2.0 * workers)
  return view.settings.window or math.min(ample, 0.0 + workers + queue_limit), workers
end

---@param view tidepool.ViewFields
---@param total? integer
---@return fun(done: integer, total?: integer)? report
---@return function? finish
local function open_progress(view, total)
  local progress = view.settings.progress
  if type(progress) == "function" then return progress end
  if progress and core.has_terminal() then
    return core.import "progress"(view.settings.name, total)
  end
end

---Returns a function that gives each item's index, success and value, and a closing value.
---@param view tidepool.ViewFields
---@param fn function
---@param ordered boolean
---@param decider? "failure"
---@param items any
---@param state any
---@param control any
---@param closing any
---@return fun(): integer?, boolean?, any
---@return table
local function start(view, fn, ordered, decider, items, state, control, closing)
  local item_at, total = open_items(items, state, control)
  local batch = core.batch(view.pool, fn, decider)
  local submit, take, request = batch.submit, batch.take, view.request
  local window = window_of(view)
  local report, finish_report = open_progress(view, total)
  local pulled, done, given, exhausted, closed = 0, 0, 0, false, false
  local successes, values = {}, {} -- finished out of turn
  local source_error ---@type table?

  local function close()
    if closed then return end
    closed = true
    batch:close()
    if finish_report then finish_report() end
    local _ <close> = closing
  end

  ---@return any
  local function pull()
    if total then return item_at(pulled + 1) end
    -- Items already in flight are still owed to the caller, so the error waits its turn.
    local ok, item = pcall(item_at)
    if ok then return item end
    source_error = { item }
  end

  ---The next item to finish. An iterator may be slow, so what is ready does not wait for a full
  ---window; two items are pulled first, so that the window still fills.
  ---@return integer?, boolean?, any
  local function next_finished()
    local pulls = 0
    while not exhausted and pulled - given < window do
      if not total and pulls >= 2 then
        local index, ok, value = take(batch, false)
        if index then return index, ok, value end
      end
      local item = pull()
      if item == nil then
        exhausted = true
      else
        pulled, pulls = pulled + 1, pulls + 1
        local err = submit(batch, request, pulled, item)
        if err then return pulled, false, err end
      end
    end
    if done < pulled then return take(batch, true) end
  end

  local function step()
    while not closed do
      local turn = given + 1
      local ok = successes[turn]
      if ok ~= nil then
        local value = values[turn]
        given, successes[turn], values[turn] = turn, nil, nil
        return turn, ok, value
      end
      local index, value
      index, ok, value = next_finished()
      if not index then
        close()
        if source_error then error(source_error[1], 0) end
        return
      end
      done = done + 1
      if not ok then value.index = index end
      if report then report(done, total) end
      if index == turn or not ordered then
        given = turn
        return index, ok, value
      end
      successes[index], values[index] = ok, value
    end
  end

  return step, setmetatable({}, { __close = close })
end

local map = {}

---@param view tidepool.ViewFields
---@param fn function
---@param ... any the items
---@return function, nil, nil, table
function map.imap(view, fn, ...)
  local step, closer = start(view, fn, view.settings.ordered ~= false, nil, ...)
  return step, nil, nil, closer
end

---@param view tidepool.ViewFields
---@param fn function
---@param items any
---@param ... any
---@return any[]
function map.map(view, fn, items, ...)
  if not view.settings.progress and not core.is_callable(items) then
    local _, length = open_items(items, ...)
    local batch <close> = core.batch(view.pool, fn, "failure")
    local results, index, err = batch:run(view.request, items, length, window_of(view))
    if results then return results end
    err.index = index
    error(err)
  end
  local step, closer = start(view, fn, false, "failure", items, ...)
  local results = {}
  for index, ok, value in step, nil, nil, closer do
    if not ok then error(value) end
    results[index] = value
  end
  return results
end

return map
