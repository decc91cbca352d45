-- A map's window: it pulls items from a source, and keeps a bounded number of them in flight on an
-- executor. It is in Lua because an iterator or a progress function may yield.
---@type tidepool.Core
local core = ...

---@class tidepool.MapShape
---@field length? integer
---@field window? integer
---@field fails_fast boolean
---@field batch? integer|boolean
---@field is_unordered? boolean its items' output is not held
---@field takes_turns? boolean an item's output waits for `give_turn`
---@field is_reduce? boolean the function is a step, and each item a tidepool.Part

---An executor's side of a map. An item that is refused has finished, and `add` gives its error.
---`is_cut_off` says that no later one would be accepted either.
---@class tidepool.MapTasks
---@field shape fun(self: tidepool.MapTasks): integer, integer, boolean? the window, the fewest items worth adding, and whether they change
---@field add fun(self: tidepool.MapTasks, index: integer, item: any, key: any): (err: table?), (is_cut_off: boolean?)
---@field add_list fun(self: tidepool.MapTasks, list: any, first: integer, last: integer): (last: integer), (err: table?), (is_cut_off: boolean?)
---@field add_lines? fun(self: tidepool.MapTasks, lines: any, first: integer, last: integer): integer the last that it added
---@field take fun(self: tidepool.MapTasks, timeout: number?): (index: integer?), (ok: boolean?), any
---@field take_into? fun(self: tidepool.MapTasks, results: table?): (results: table?), (count: integer), (failed: integer?), (err: table?) makes the list once there is a result
---@field give_turn? fun(self: tidepool.MapTasks, index: integer)
---@field finish? fun(self: tidepool.MapTasks) after the last item: raises if output was lost
---@field close fun(self: tidepool.MapTasks)

---@class tidepool.Window
---@field next fun(delivered: integer): integer?, boolean?, any the next item to finish
---@field collect fun(): table, integer?, table? all results, or else the first failure

-- Seconds between looks at a source that has nothing yet. A result ends the wait at once.
local SHORTEST_LOOK, LONGEST_LOOK = 0.0002, 0.01

---@param tasks tidepool.MapTasks
---@param source tidepool.Source
---@param key_of? function
---@return tidepool.Window
return function(tasks, source, key_of)
  local add, add_list, take = tasks.add, tasks.add_list, tasks.take
  local list, pull, poll = source.list, source.pull, source.poll
  local length, pulled, finished = source.length or math.maxinteger, 0, 0
  local window, grain, shape_changes = tasks:shape()
  local may_be_slow = not (list or source.lines and source.lines.file)
  local add_lines = source.lines and not key_of and tasks.add_lines
  local state, control = source.state, source.control
  ---Items in flight are still owed to the caller, so an error that ends the source waits its turn.
  local last_error ---@type table?

  ---For the item that was pulled last. Gives its outcome, unless no later one would be accepted either.
  ---@param err table
  ---@param is_cut_off? boolean
  ---@return integer?, boolean?, table?
  local function refuse(err, is_cut_off)
    if not is_cut_off then return pulled, false, err end
    pulled, length, last_error = pulled - 1, pulled - 1, { err }
  end

  ---These two add items while there is room. They give an item's outcome, if one comes up meanwhile.
  ---@param delivered integer
  ---@return integer?, boolean?, any
  local function fill_from_list(delivered)
    while pulled < length do
      if shape_changes then
        window, grain = tasks:shape()
      end
      local room = window - (pulled - delivered)
      if room <= 0 or room < grain and room < length - pulled and finished < pulled then return end
      local err, is_cut_off
      if key_of then
        local item = list[pulled + 1]
        local key = core.check_key((key_of(item)))
        pulled = pulled + 1
        err, is_cut_off = add(tasks, pulled, item, key)
      else
        pulled, err, is_cut_off =
          add_list(tasks, list, pulled + 1, pulled + math.min(room, length - pulled))
      end
      if err then return refuse(err, is_cut_off) end
    end
  end

  ---@param delivered integer
  ---@return integer?, boolean?, any
  local function fill_from_iterator(delivered)
    local pulls, look = 0, SHORTEST_LOOK
    while pulled < length do
      if shape_changes then window = tasks:shape() end
      if pulled - delivered >= window then return end
      -- An iterator may be slow, so what is ready does not wait for a full window.
      if may_be_slow and pulls >= 2 and finished < pulled then
        local index, ok, value = take(tasks, 0)
        if index then return index, ok, value end
      end
      local last = add_lines
          and add_lines(
            tasks,
            pull,
            pulled + 1,
            delivered + math.min(window, math.maxinteger - delivered)
          )
        or pulled
      if last > pulled then
        pulled, pulls = last, 2
        goto continue
      end
      local ok, item, reason =
        pcall(poll and finished < pulled and poll or pull --[[@as function]], state, control)
      if ok and item ~= nil then
        local key = key_of and core.check_key((key_of(item)))
        pulled, pulls, control = pulled + 1, pulls + 1, item
        local err, is_cut_off = add(tasks, pulled, item, key)
        if err then return refuse(err, is_cut_off) end
      elseif ok and poll and finished < pulled and reason == "timeout" then
        look = math.min(2 * look, LONGEST_LOOK)
        local index, succeeded, value = take(tasks, look)
        if index then return index, succeeded, value end
      else
        length, last_error = pulled, not ok and { item } or nil
      end
      ::continue::
    end
  end

  local fill = list and fill_from_list or fill_from_iterator

  local function next_finished(delivered)
    local index, ok, value = fill(delivered)
    if not index then
      if finished == pulled and last_error then error(last_error[1], 0) end
      if finished == pulled then return tasks.finish and tasks:finish() end
      index, ok, value = take(tasks)
    end
    finished = finished + 1
    return index, ok, value
  end

  local function collect()
    local take_into, results = not may_be_slow and tasks.take_into, nil
    while true do
      local index, ok, value = (take_into and fill or next_finished)(finished)
      finished = finished + (take_into and index and 1 or 0)
      if not index and take_into and finished < pulled then
        local count
        results, count, index, value = take_into(tasks, results)
        if index then return results, index, value end
        finished = finished + count
      elseif not index then
        if take_into then next_finished(finished) end -- which has only a last error left to raise
        return results or {}
      elseif ok then
        results = results or {}
        results[index] = value
      else
        return {}, index, value
      end
    end
  end

  return { next = next_finished, collect = collect }
end
