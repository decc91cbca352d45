-- pool:map and pool:imap: a window's outcomes, in order and with progress.
---@type tidepool.Core
local core = ...
local OpenMap = core.import "open_map"

---@param open tidepool.OpenMap
---@param fn any
---@param fails_fast boolean
---@param ... any the items
---@return tidepool.Window
local function start(open, fn, fails_fast, ...)
  local source, settings = open:open_source(fn, 1, ...), open.view.settings
  return open:open_window(fn, source, {
    length = source.length,
    window = settings.window,
    batch = settings.batch,
    fails_fast = fails_fast,
    takes_turns = not fails_fast,
  })
end

---Returns a function that gives each item's index, success and value.
---@param open tidepool.OpenMap
---@param window tidepool.Window
---@param is_ordered boolean
---@return fun(): integer?, boolean?, any
local function iterate(open, window, is_ordered)
  local next_finished, report, total = window.next, open:open_progress(), open.source.length
  local done, delivered, tasks = 0, 0, open.tasks
  local give_turn = is_ordered and tasks and tasks.give_turn
  local successes, values = {}, {} -- finished out of turn
  return function()
    if tasks and give_turn then give_turn(tasks, delivered + 1) end
    while not open.is_closed do
      local turn = delivered + 1
      local ok = successes[turn]
      if ok ~= nil then
        local value = values[turn]
        delivered, successes[turn], values[turn] = turn, nil, nil
        return turn, ok, value
      end
      local index, value
      index, ok, value = next_finished(delivered)
      if not index or open.is_closed then break end
      done = done + 1
      if not ok then open:locate(value, index) end
      if report then report(done, total) end
      if index == turn or not is_ordered then
        delivered = turn
        return index, ok, value
      end
      successes[index], values[index] = ok, value
    end
    open:__close()
  end
end

local map = {}

---@param view tidepool.View
---@param fn function
---@param ... any the items
---@return function, nil, nil, table
function map.imap(view, fn, ...)
  local open, step = OpenMap.new(view, (select(4, ...))), nil
  local _ <close> = setmetatable({}, { __close = function() return step or open:__close() end })
  step = iterate(open, start(open, fn, false, ...), view.settings.ordered ~= false)
  return step, nil, nil, open
end

---@param view tidepool.View
---@param fn function
---@param ... any the items
---@return any[]
function map.map(view, fn, ...)
  local open <close> = OpenMap.new(view, (select(4, ...)))
  local window = start(open, fn, true, ...)
  if not view.settings.progress then
    local results, index, err = window.collect()
    if index then error(open:locate(assert(err), index)) end
    return results
  end
  local results = {}
  for index, ok, value in iterate(open, window, false) do
    if not ok then error(value) end
    results[index] = value
  end
  return results
end

return map
