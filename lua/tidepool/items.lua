-- What a map runs over: a list, or an iterator as a generic `for` would call it.
---@type tidepool.Core
local core = ...

---@class tidepool.Source
---@field list? any
---@field length? integer
---@field lines? tidepool.LinesDescription if it is what tidepool.lines gave
---@field pull? fun(state: any, control: any): any the next item, or nil at the end
---@field state? any
---@field control? any for the first pull; after that, the item before
---@field poll? fun(state: any, control: any): any, string? the same without waiting: nil and "timeout" if there is none yet

local ipairs_step = ipairs {}

---The words of a command line have the program's own before them, at 0 and below.
---@param list table
local function is_command_line(list)
  return rawequal(list, rawget(_G, "arg"))
    or type(list[0]) == "string" and type(list[-1]) == "string"
end

---@param list table
---@return integer
local function length_of_list(list)
  local length, keys = #list, 0
  for key in pairs(list) do
    if math.type(key) == "integer" and key >= 1 and key <= length then
      keys = keys + 1
    elseif math.type(key) ~= "integer" or key > 0 or not is_command_line(list) then
      core.raise_at_caller(
        ("items must be a list or an iterator, but this table has the key '%s': "):format(key)
          .. "give table.move(t, 1, #t, 1, {}) for its list, or pairs(t) for its keys"
      )
    end
  end
  if keys ~= length then
    core.raise_at_caller(
      "items must be a list or an iterator, but this table has holes: give pairs(t) for its keys"
    )
  end
  return length
end

---@param extra any what came after a list
local function check_extra(extra)
  if extra ~= nil then
    core.raise_at_caller(
      "a map takes nothing after its list. If a call gives that, put it in parentheses: (f()). "
        .. "The function gets only the item, so let it use a local; options go in pool:with{...}"
    )
  end
end

---For a function that has a parameter for it, which would be nil.
---@param iterator function
---@return function
local function refusing_second_value(iterator)
  return function(state, control)
    local item, second = iterator(state, control)
    if item ~= nil and second ~= nil then
      core.raise_at_caller(
        "the function gets only the iterator's first value: remove its last parameter, and look "
          .. "the second value up as t[key], or make each item a table of both"
      )
    end
    return item
  end
end

---@param iterator function
---@param state any
---@param control any
---@return tidepool.Source
local function from_iterator(iterator, state, control)
  local channel = core.channel_of(iterator)
  return {
    pull = iterator,
    state = state,
    control = control,
    poll = channel and function() return channel:receive(0) end,
  }
end

---@param takes_more boolean the function has a parameter after the item
---@param items any
---@param state any
---@param control any
---@return tidepool.Source
return function(takes_more, items, state, control)
  if items == ipairs_step then
    core.raise_at_caller "pass the list itself: ipairs would give its indices"
  end
  local lines = core.describe_lines(items)
  if lines then
    return { lines = lines, pull = items, poll = function() return core.poll_lines(items) end }
  end
  if getmetatable(items) == "tidepool.range" or core.is_array(items) then
    check_extra(state)
    return { list = items, length = #items }
  end
  if core.is_callable(items) then
    return from_iterator(
      takes_more and not core.channel_of(items) and refusing_second_value(items) or items,
      state,
      control
    )
  end
  if type(items) ~= "table" and not core.is_shared(items) then
    local hint = (type(items) == "string" or type(items) == "userdata")
        and "; for a file, use tidepool.lines"
      or ""
    core.raise_at_caller(
      ("items must be a list or an iterator (got %s)%s"):format(type(items), hint)
    )
  end
  check_extra(state)
  return { list = items, length = core.length_if_plain_list(items) or length_of_list(items) }
end
