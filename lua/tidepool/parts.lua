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

---Each run's total is copied and merged, so there should be few runs; but the last ones must be short,
---for the workers to finish together. So each round of runs takes a fraction of what is left.
---@param length integer
---@param workers integer
---@param fraction number
---@param most integer in a part
---@return integer count
---@return fun(part: integer): integer before how much comes before a part
local function cut_shrinking(length, workers, fraction, most)
  local least = share_of(length, PARTS_PER_WORKER * workers, most)
  local full = math.max(length - math.ceil(most * workers / fraction), 0) // most
  local ends = { [0] = full * most }
  while ends[#ends] < length do
    local size =
      math.min(math.max(math.floor((length - ends[#ends]) * fraction / workers), least), most)
    for _ = 1, workers do
      local left = length - ends[#ends]
      ends[#ends + 1] = left > 0 and ends[#ends] + math.min(size, left) or nil
    end
  end
  return full + #ends, function(part) return ends[part - 1 - full] or (part - 1) * most end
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
  local count, before = cut_shrinking(length, reach.workers, 1 / 2, most)
  if reach.size_of and not step then
    local ends = ends_by_size(list, length, batch or before(2), reach.size_of)
    count, before = #ends, function(part) return ends[part - 1] end
  elseif batch then
    count, before = (length - 1) // batch + 1, function(part) return (part - 1) * batch end
  end
  local function make(part)
    local first, last = before(part) + 1, part < count and before(part + 1) or length
    if step then
      return { initial = initial, first = list[first], last = list[last], step = step }
    end
    if is_in_place then return { initial = initial, items = list, first = first, last = last } end
    local items = table.move(list, first, last, 1, core.new_list(last - first + 1))
    return { initial = initial, items = items, first = 1, last = #items }
  end
  return made_on_demand(count, make, before)
end

---@param source tidepool.Source
---@param initial any
---@param reach tidepool.Reach
---@return tidepool.Parts
local function cut_file(source, initial, reach)
  local lines = assert(source.lines)
  local count, bytes_before =
    cut_shrinking(math.max(lines.last - lines.first, 0), reach.workers, 2 / 3, MOST_FILE_BYTES)
  local function start_of(part) return lines.first + bytes_before(part) end
  local function make(first, last, is_aligned)
    return {
      initial = initial,
      file = lines.file,
      name = lines.name,
      first = first,
      last = last,
      is_aligned = is_aligned,
      is_csv = lines.is_csv,
    }
  end
  -- Where a record of CSV begins depends on all the quotes before it.
  if lines.is_csv then
    local first, cuts, starts = lines.first, 0, { 0 }
    local function pull()
      repeat
        cuts = cuts + 1
      until cuts >= count or start_of(cuts + 1) > first
      local last, records =
        core.skip_lines_to(source.pull, cuts < count and start_of(cuts + 1) or lines.last)
      local part = records > 0 and make(first, last, true) or nil
      first, starts[#starts + 1] = last, starts[#starts] + records
      return part
    end
    return { pull = pull, before = function(part) return starts[part] end }
  end
  -- Only an error needs this, so the lines of parts that have not finished are counted here.
  local function before(part, earlier, counted)
    pcall(function()
      for _ in
        core.lines_of_part(lines.file, lines.name, start_of(earlier), start_of(part), earlier == 1)
      do
        counted = counted + 1
      end
    end)
    return counted
  end
  return made_on_demand(
    count,
    function(part) return make(start_of(part), start_of(part + 1), part == 1) end,
    before
  )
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
    return cut_file(source, initial, reach)
  end
  return cut_iterator(source, initial, reach, size)
end
