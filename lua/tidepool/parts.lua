-- Cuts the items of a reduce into parts, one for each run. See tidepool.Part.
---@type tidepool.Core
local core = ...

---A source of parts. `before` gives how many items come before a part, from how many come before an
---earlier one.
---@class tidepool.Parts: tidepool.Source
---@field before fun(part: integer, earlier: integer, count: integer): integer
---@field forget? fun(part: integer)

---What the workers of an executor are like.
---@class tidepool.Reach
---@field workers integer
---@field window integer parts in flight
---@field shares_lists boolean they take shared lists and arrays
---@field reads_files boolean
---@field size_of? fun(item: any): integer where a part must not be too large

-- With several parts for each worker, one slow part does not leave the others idle for long.
local PARTS_PER_WORKER = 8
local MOST_COPIED, MOST_IN_PLACE = 1 << 16, 1 << 20 -- items
local MOST_FILE_BYTES = 64 << 20
local MOST_PULLED, MOST_PULLED_BYTES = 1 << 14, 1 << 20

---@param size integer
---@param parts integer
---@param most integer
---@return integer
local function share_of(size, parts, most)
  return math.min(math.max((size - 1) // parts + 1, 1), most)
end

---@param count integer
---@param make fun(part: integer): tidepool.Part
---@param before fun(part: integer, earlier: integer, count: integer): integer
---@return tidepool.Parts
local function made_on_demand(count, make, before)
  local list = setmetatable({}, { __index = function(_, part) return make(part) end })
  return { list = list, length = count, before = before }
end

---@param list any
---@param length integer
---@param most integer items in a part
---@param size_of fun(item: any): integer
---@return integer[] the last place of each part, and 0 before the first
local function ends_by_size(list, length, most, size_of)
  local ends, bytes = { [0] = 0 }, 0
  for place = 1, length do
    local size = size_of(list[place])
    if place - ends[#ends] > most or bytes > 0 and bytes + size > MOST_PULLED_BYTES then
      ends[#ends + 1], bytes = place - 1, 0
    end
    bytes = bytes + size
  end
  ends[#ends + 1] = length > 0 and length or nil
  return ends
end

---@param source tidepool.Source
---@param initial any
---@param reach tidepool.Reach
---@param batch? integer
---@return tidepool.Parts
local function cut_list(source, initial, reach, batch)
  local list, length = source.list, source.length --[[@as integer]]
  local _, step = core.import("sequences").range_parts(list)
  local is_in_place = step or reach.shares_lists and type(list) == "userdata"
  local most = is_in_place and MOST_IN_PLACE or MOST_COPIED
  local size = batch or share_of(length, PARTS_PER_WORKER * reach.workers, most)
  local ends = reach.size_of and not step and ends_by_size(list, length, size, reach.size_of)
  local function before(part) return ends and ends[part - 1] or (part - 1) * size end
  local function make(part)
    local first = before(part) + 1
    local last = ends and ends[part] or first + math.min(size - 1, length - first)
    if step then
      return { initial = initial, first = list[first], last = list[last], step = step }
    end
    if is_in_place then return { initial = initial, items = list, first = first, last = last } end
    local items = table.move(list, first, last, 1, core.new_list(last - first + 1))
    return { initial = initial, items = items, first = 1, last = #items }
  end
  return made_on_demand(ends and #ends or (length - 1) // size + 1, make, before)
end

---@param lines tidepool.LinesDescription
---@param initial any
---@param reach tidepool.Reach
---@return tidepool.Parts
local function cut_file(lines, initial, reach)
  local bytes = math.max(lines.last - lines.first, 0)
  local size = share_of(bytes, PARTS_PER_WORKER * reach.workers, MOST_FILE_BYTES)
  local function start_of(part) return lines.first + math.min((part - 1) * size, bytes) end
  local function make(part)
    local first, last = start_of(part), start_of(part + 1)
    local file, name = lines.file, lines.name
    return {
      initial = initial,
      file = file,
      name = name,
      first = first,
      last = last,
      is_first = part == 1,
    }
  end
  -- Only an error needs this, so the lines of parts that have not finished are counted here.
  local function before(part, earlier, count)
    local first, last = start_of(earlier), start_of(part)
    pcall(function()
      for _ in core.lines_of_part(lines.file, lines.name, first, last, earlier == 1) do
        count = count + 1
      end
    end)
    return count
  end
  return made_on_demand((bytes - 1) // size + 1, make, before)
end

---The length is not known, so the parts start small and grow with what has been seen.
---@param source tidepool.Source
---@param initial any
---@param reach tidepool.Reach
---@param batch? integer
---@return tidepool.Parts
local function cut_iterator(source, initial, reach, batch)
  local pulled, parts, starts, has_ended = 0, 0, {}, false
  local state, control, size_of = source.state, source.control, reach.size_of
  local last_error ---@type table?

  local function gather(items, may_wait)
    local size = batch or share_of(pulled, PARTS_PER_WORKER * reach.workers, MOST_PULLED)
    local pull, poll, count, bytes = source.pull, source.poll, 0, 0
    ---@cast pull function
    while count < size and (batch and not size_of or bytes < MOST_PULLED_BYTES) do
      -- What has arrived is not held back, unless the script has chosen the size.
      local take = not batch and (count > 0 or not may_wait) and poll or pull
      local item, reason = take(state, control)
      if item == nil then
        has_ended = not poll or reason ~= "timeout"
        return
      end
      count, bytes =
        count + 1, bytes + (type(item) == "string" and #item or size_of and size_of(item) or 0)
      items[count], control = item, item
    end
  end

  local function next_part(may_wait)
    local items = {}
    if not has_ended then
      local ok, err = pcall(gather, items, may_wait)
      has_ended, last_error = has_ended or not ok, not ok and { err } or nil
    end
    if #items == 0 and last_error then error(last_error[1], 0) end
    if #items == 0 then return nil, not has_ended and "timeout" or nil end
    parts = parts + 1
    starts[parts], pulled = pulled, pulled + #items
    return { initial = initial, items = items, first = 1, last = #items }
  end

  return {
    pull = function() return next_part(true) end,
    poll = source.poll and function() return next_part(false) end,
    before = function(part) return starts[part] end,
    forget = function(part) starts[part] = nil end,
  }
end

---@param source tidepool.Source
---@param initial any
---@param reach tidepool.Reach
---@param batch? integer|boolean
---@return tidepool.Parts
return function(source, initial, reach, batch)
  local size = math.tointeger(batch --[[@as integer]])
  if source.list then return cut_list(source, initial, reach, size) end
  local lines = source.lines
  if lines and lines.file and reach.reads_files and not size then
    return cut_file(lines, initial, reach)
  end
  return cut_iterator(source, initial, reach, size)
end
