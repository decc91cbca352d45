-- pool:reduce: a map over parts of the items, whose totals are merged in order.
---@type tidepool.Core
local core = ...
local OpenMap, cut = core.import "open_map", core.import "parts"
local run_part, check_neutral = core.import "run_part", core.import "neutral"

local next_total = core.import("totals").next_total

local reduce = {}

---An inline task gets its item as it is, so here the run makes its own copy of `initial`.
---@param step function
---@return fun(part: tidepool.Part): table
function reduce.run_inline(step)
  return function(part)
    local own = setmetatable({ initial = core.copy(part.initial) }, { __index = part })
    return run_part(step, own, core.note_position)
  end
end

---Which of its part's items an error is of. One that could not travel is named in the message.
---@param err table
---@return integer
local function position_of(err)
  local position, rest = err.message:match "^item%.items%[(%d+)%](.*)"
  if err.kind ~= "transfer" or not position then return err.index or 1 end
  err.message = "item" .. rest
  return math.tointeger(tonumber(position)) or 1
end

---@param total any
---@param ... any what merge gave for it
---@return any
local function merged(total, ...)
  local ok, result = pcall(next_total, "merge", total, ...)
  if not ok then error(core.wrap_error(result)) end
  return result
end

---@param value any
---@param role string
local function check_function(value, role)
  if not core.is_callable(value) then
    local message =
      "reduce takes initial, step, merge and items, and its %s must be a function (got %s)"
    core.raise_at_caller(message:format(role, type(value)))
  end
end

---@param view tidepool.View
---@param initial any
---@param step function|string
---@param merge function
---@param ... any the items
---@return any
function reduce.reduce(view, initial, step, merge, ...)
  local open <close> = OpenMap.new(view, (select(4, ...)))
  if type(step) ~= "string" then check_function(step, "step") end
  check_function(merge, "merge")
  if view.has_key_function then
    core.raise_at_caller "option 'key' may be a function only for a map, not for reduce"
  end
  local source, reach = open:open_source(step, 2, ...), view.executor.reach(view.target)
  check_neutral(
    initial,
    function(one, other) return next_total("merge", one, merge(one, other)) end
  )
  ---@type tidepool.Parts
  local parts = cut(source, initial, reach, view.settings.batch)
  local window = open:open_window(step, parts, {
    length = parts.length,
    window = view.settings.window or reach.window,
    fails_fast = true,
    is_reduce = true,
  })
  local report = open:open_progress()
  local total, merged_parts, merged_items, done = nil, 0, 0, 0
  local waiting = {} -- runs that finished out of turn
  while true do
    local part, ok, run = window.next(merged_parts)
    if not part then break end
    if not ok then
      open:__close()
      local index = parts.before(part, merged_parts + 1, merged_items) + position_of(run)
      -- What a C function or `error(text, 2)` takes for the caller's line.
      run.message = run.message:gsub("^tidepool:run_part:%d+: ", core.caller)
      error(open:locate(run, index))
    end
    waiting[part], done = run, done + run.count
    while waiting[merged_parts + 1] do
      merged_parts = merged_parts + 1
      local next_run = waiting[merged_parts]
      if merged_items == 0 then
        total = next_run.total
      elseif next_run.count > 0 then
        total = merged(total, merge(total, next_run.total))
      end
      waiting[merged_parts], merged_items = nil, merged_items + next_run.count
      if parts.forget then parts.forget(merged_parts) end
    end
    if report and run.count > 0 then report(done, source.length) end
  end
  if merged_items == 0 then return core.copy(initial) end
  return total
end

return reduce
