-- pool:map and pool:imap: a window's outcomes, in order and with progress.
---@type tidepool.Core
local core = ...
local open_source, open_window = core.import "items", core.import "window"

---@param view tidepool.View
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

---What a map has opened, and must close however it ends.
---@class tidepool.OpenMap
---@field closing any the fourth value of a generic `for`
---@field tasks? tidepool.MapTasks
---@field finish_report? function
---@field is_closed? boolean
local OpenMap = {}
OpenMap.__index = OpenMap

function OpenMap:__close()
  if self.is_closed then return end
  self.is_closed = true
  local _ <close> = self.closing
  if self.tasks then self.tasks:close() end
  if self.finish_report then self.finish_report() end
end

---@param view tidepool.View
---@param fn any
---@param fails_fast boolean
---@param ... any the items
---@return tidepool.Window, tidepool.Source
function OpenMap:start(view, fn, fails_fast, ...)
  local source, settings = open_source(view, ...), view.settings
  local shape = { length = source.length, window = settings.window, fails_fast = fails_fast }
  self.tasks = view.executor.open_map(view.target, view.request, fn, shape)
  local key_of = view.has_key_function and settings.key or nil
  return open_window(self.tasks, source, key_of --[[@as function?]]), source
end

---Returns a function that gives each item's index, success and value.
---@param view tidepool.View
---@param window tidepool.Window
---@param source tidepool.Source
---@param is_ordered boolean
---@return fun(): integer?, boolean?, any
function OpenMap:iterate(view, window, source, is_ordered)
  local next_finished, total, done, delivered = window.next, source.length, 0, 0
  local successes, values = {}, {} -- finished out of turn
  local report
  report, self.finish_report = open_progress(view, total)
  return function()
    while not self.is_closed do
      local turn = delivered + 1
      local ok = successes[turn]
      if ok ~= nil then
        local value = values[turn]
        delivered, successes[turn], values[turn] = turn, nil, nil
        return turn, ok, value
      end
      local index, value
      index, ok, value = next_finished(delivered)
      if not index or self.is_closed then break end
      done = done + 1
      if not ok then value.index = index end
      if report then report(done, total) end
      if index == turn or not is_ordered then
        delivered = turn
        return index, ok, value
      end
      successes[index], values[index] = ok, value
    end
    self:__close()
  end
end

local map = {}

---@param view tidepool.View
---@param fn function
---@param ... any the items
---@return function, nil, nil, table
function map.imap(view, fn, ...)
  local open, step = setmetatable({ closing = select(4, ...) }, OpenMap), nil
  local _ <close> = setmetatable({}, { __close = function() return step or open:__close() end })
  local window, source = open:start(view, fn, false, ...)
  step = open:iterate(view, window, source, view.settings.ordered ~= false)
  return step, nil, nil, open
end

---@param view tidepool.View
---@param fn function
---@param items any
---@param state any
---@param control any
---@param closing any
---@return any[]
function map.map(view, fn, items, state, control, closing)
  local open <close> = setmetatable({ closing = closing }, OpenMap)
  local window, source = open:start(view, fn, true, items, state, control)
  local results = core.new_list(source.length or 0)
  if view.settings.progress then
    for index, ok, value in open:iterate(view, window, source, false) do
      if not ok then error(value) end
      results[index] = value
    end
    return results
  end
  local index, err = window.collect(results)
  if not err then return results end
  err.index = index
  error(err)
end

return map
