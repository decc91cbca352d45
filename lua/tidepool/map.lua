-- pool:map and pool:imap, around a batch, which keeps the window of items in flight.
---@type tidepool.Core
local core = ...
local check_items = core.import "items"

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
---@param is_stream boolean true for imap, which goes on after a failure
---@param items any
---@param state any
---@param control any
---@param closing any
---@return fun(): integer?, boolean?, any
---@return table
local function start(view, fn, is_stream, items, state, control, closing)
  local batch, report, finish_report, closed, started
  local function close()
    if closed then return end
    closed = true
    local _ <close> = closing
    if batch then batch:close() end
    if finish_report then finish_report() end
  end
  local _ <close> = setmetatable({}, { __close = function() return started or close() end })

  local total = check_items(view.pool, items, state)
  local open_batch = view.open_batch or view.is_inline and core.import("inline").batch or core.batch
  batch = open_batch(view.pool, fn, total, view.settings.window, not is_stream)
  report, finish_report = open_progress(view, total)
  local advance, feed, request, list = batch.advance, batch.feed, view.request, total and items
  local ordered = is_stream and view.settings.ordered ~= false
  local done, delivered = 0, 0
  local successes, values = {}, {} -- finished out of turn
  local source_error ---@type table?

  ---@return integer?, boolean?, any
  local function next_finished()
    while true do
      local index, ok, value = advance(batch, request, list, delivered)
      if index ~= false then return index, ok, value end
      ok, control = pcall(items, state, control)
      -- Items already in flight are still owed to the caller, so the error waits its turn.
      if not ok then
        source_error, control = { control }, nil
      end
      index, ok, value = feed(batch, request, control)
      if index then return index, ok, value end
    end
  end

  local function step()
    while not closed do
      local turn = delivered + 1
      local ok = successes[turn]
      if ok ~= nil then
        local value = values[turn]
        delivered, successes[turn], values[turn] = turn, nil, nil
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
        delivered = turn
        return index, ok, value
      end
      successes[index], values[index] = ok, value
    end
  end

  started = true
  return step, setmetatable({}, { __close = close })
end

local map = {}

---@param view tidepool.ViewFields
---@param fn function
---@param ... any the items
---@return function, nil, nil, table
function map.imap(view, fn, ...)
  local step, closer = start(view, fn, true, ...)
  return step, nil, nil, closer
end

---@param view tidepool.ViewFields
---@param fn function
---@param items any
---@param ... any
---@return any[]
function map.map(view, fn, items, ...)
  local is_plain_list = not core.is_callable(items) and select("#", ...) == 0
  if is_plain_list and not view.settings.progress and not (view.is_inline or view.open_batch) then
    local length = check_items(view.pool, items)
    local batch <close> = core.batch(view.pool, fn, length, view.settings.window, true)
    local results, _, err = batch:collect(view.request, items)
    if not err then return results end
    err.index = results
    error(err)
  end
  local step, closer = start(view, fn, false, items, ...)
  local results = {}
  for index, ok, value in step, nil, nil, closer do
    if not ok then error(value) end
    results[index] = value
  end
  return results
end

return map
