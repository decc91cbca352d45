-- A queue's side of a map with the option `batch`: each job has several items. job.lua describes its
-- outcome.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local outcomes = import "outcomes"

local IN_FLIGHT = 32 -- batches
local MOST_ITEMS, GROWTH = 1024, 4
-- For batch = true, in seconds: what a batch should take, and when it hands the rest back.
local TARGET, TIME_LIMIT = 0.02, 0.1

---@param jobs tidepool.redis.MapJobs
---@param retry? function submits items as jobs of their own
---@param shape tidepool.MapShape
---@return tidepool.MapTasks
return function(jobs, retry, shape)
  local batches, is_adaptive = { close = jobs.close }, shape.batch == true
  local size = is_adaptive and 1 or math.tointeger(shape.batch) --[[@as integer]]
  local filling, filling_from, filling_since = {}, 0, 0
  local items_of = {} -- of each batch in flight, by its first index
  local ready, taken = {}, 0 -- an index, a success and a value for each item

  local function add_ready(index, ok, value)
    local last = #ready
    ready[last + 1], ready[last + 2], ready[last + 3] = index, ok, { value }
  end

  ---Halves the items for as long as they cannot be stored together.
  local function submit(first, items)
    local bytes, _, problem, cause = outcomes.encode(is_adaptive and TIME_LIMIT or math.huge, items)
    if bytes then
      items_of[first] = items
      return jobs:add_encoded(first, bytes)
    elseif #items == 1 then
      return add_ready(first, pcall(outcomes.check_encoded, "argument", nil, 1, problem, cause))
    end
    local half = #items // 2
    submit(first, table.move(items, 1, half, 1, {}))
    submit(first + half, table.move(items, half + 1, #items, 1, {}))
  end

  local function flush()
    local items = filling
    filling = {}
    if #items > 0 then submit(filling_from, items) end
  end

  function batches.shape()
    local window = shape.window or math.min(size, 1 << 40) * IN_FLIGHT
    return window, math.min(size, window), is_adaptive
  end

  function batches.add(_, index, item)
    if #filling == 0 then
      filling_from, filling_since = index, core.now()
    end
    -- The caller may change a table before the batch is full, or before an item is submitted again.
    if type(item) == "table" then
      local ok, bytes = pcall(outcomes.check_encoded, "argument", outcomes.encode(item))
      if not ok then
        flush()
        return bytes
      end
      item = assert(outcomes.decode(bytes))[1]
    end
    filling[#filling + 1] = item
    local is_late = is_adaptive and not shape.length and core.now() - filling_since > TIME_LIMIT
    local left = shape.length and is_adaptive and (shape.length - filling_from) // IN_FLIGHT + 1
    if #filling >= math.min(size, left or size) or index == shape.length or is_late then flush() end
  end

  function batches.add_list(self, list, first, last)
    for index = first, last do
      local err = self:add(index, list[index])
      if err then return index, err end
    end
    return last
  end

  local function fail(index, item, err)
    if retry and outcomes.RETRIED[err.kind] then
      return jobs:add_encoded(index, outcomes.encode(item), retry, outcomes.encode_failure(err))
    end
    add_ready(index, false, err)
  end

  local function open_batch(first, items, seconds, list)
    for place, outcome in ipairs(list) do
      if type(outcome) == "table" then
        add_ready(first + place - 1, true, outcome[1])
      else
        fail(first + place - 1, items[place], outcomes.to_error(outcome))
      end
    end
    if is_adaptive and seconds > 0 then
      size = math.floor(
        math.max(1, math.min(#list * TARGET / seconds, math.max(size, GROWTH * #list), MOST_ITEMS))
      )
    end
    local share = (#items - #list - 1) // IN_FLIGHT + 1
    for from = #list + 1, #items, math.max(share, 1) do
      submit(first + from - 1, table.move(items, from, math.min(from + share - 1, #items), 1, {}))
    end
  end

  function batches.take(_, timeout)
    while taken == #ready do
      ready, taken = {}, 0
      if timeout ~= 0 then flush() end
      if #ready > 0 then break end
      local first, ok, value, list = jobs:take(timeout)
      local items = items_of[first]
      if not first or not items then return first, ok, value end -- nothing yet, or an item that was retried
      items_of[first] = nil
      if ok then open_batch(first, items, value, list) end
      for place = 1, ok and 0 or #items do
        fail(first + place - 1, items[place], outcomes.to_error(outcomes.encode_failure(value)))
      end
    end
    taken = taken + 3
    return ready[taken - 2], ready[taken - 1], ready[taken][1]
  end

  return batches
end
