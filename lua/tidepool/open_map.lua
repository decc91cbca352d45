-- What a map or a reduce has opened, and must close however it ends.
---@type tidepool.Core
local core = ...
local open_source, open_window = core.import "items", core.import "window"

---@class tidepool.OpenMap
---@field view tidepool.View
---@field source tidepool.Source
---@field closing any the fourth value of a generic `for`
---@field tasks? tidepool.MapTasks
---@field finish_report? function
---@field is_closed? boolean
local OpenMap = {}
OpenMap.__index = OpenMap

---It raises nothing, so that the caller can make it a <close> variable first.
---@param view tidepool.View
---@param closing any
---@return tidepool.OpenMap
function OpenMap.new(view, closing)
  local map = { view = view, closing = closing, is_closed = false }
  return setmetatable(map, OpenMap)
end

function OpenMap:__close()
  if self.is_closed then return end
  self.is_closed = true
  local _ <close> = self.closing
  if self.tasks then self.tasks:close() end
  if self.finish_report then self.finish_report() end
end

---@param fn any
---@param place integer of the item among its parameters
---@param items any
---@param state any
---@param control any
---@return tidepool.Source
function OpenMap:open_source(fn, place, items, state, control)
  self.source = open_source(core.count_parameters(fn) > place, items, state, control)
  if self.source.lines then self.closing = items end
  return self.source
end

---@param fn any
---@param source tidepool.Source of what each task gets
---@param shape tidepool.MapShape
---@return tidepool.Window
function OpenMap:open_window(fn, source, shape)
  local view = self.view
  shape.is_unordered = view.settings.ordered == false
  self.tasks = view.executor.open_map(view.target, view.request, fn, shape)
  local key_of = view.has_key_function and view.settings.key or nil
  return open_window(self.tasks, source, key_of --[[@as function?]])
end

---@return fun(done: integer, total?: integer)?
function OpenMap:open_progress()
  local settings = self.view.settings
  local report = type(settings.progress) == "function" and settings.progress or nil
  if settings.progress == true and core.has_terminal() then
    report, self.finish_report = core.import "progress"(settings.name, self.source.length)
  end
  return report --[[@as function?]]
end

---Says in an error which item it is of.
---@param err table
---@param index integer
---@return table
function OpenMap:locate(err, index)
  local lines = self.source.lines
  err.index = index
  if lines then
    local record = lines.lines_before + index
    local line = core.line_of_record(self.source.pull, record)
    err.message = ("%s (%s %d of %s)"):format(
      err.message,
      line and "line" or "record",
      line or record,
      lines.name
    )
  end
  return err
end

return OpenMap
