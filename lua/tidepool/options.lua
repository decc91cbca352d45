-- Checks option tables against option_table.lua, and words the errors.
---@type tidepool.Core
local core = ...
local OPTIONS = core.import "option_table"

---The fewest insertions, deletions and changes of a letter between two words.
---@param word string
---@param other string
---@return integer
local function distance(word, other)
  local row = {}
  for column = 0, #other do
    row[column] = column
  end
  for line = 1, #word do
    local diagonal = row[0]
    row[0] = line
    for column = 1, #other do
      local change = diagonal + (word:byte(line) == other:byte(column) and 0 or 1)
      diagonal = row[column]
      row[column] = math.min(change, diagonal + 1, row[column - 1] + 1)
    end
  end
  return row[#other]
end

-- Words whose nearest spelling is not what is meant.
local MEANT = {
  workers = "max_workers",
  threads = "max_workers",
  size = "max_workers",
  retry = "retries",
}

---@param typed string
---@param names string[]
---@return string
local function nearest(typed, names)
  typed = typed:sub(1, 40):lower()
  local best, least = "", math.huge
  for _, name in ipairs(names) do
    -- "max" is nearer to "max_workers" than to "name".
    local is_part = #typed >= 3 and name:find(typed, 1, true)
    local cost = name == MEANT[typed] and 0 or is_part and 1 or distance(typed, name)
    if cost < least then
      best, least = name, cost
    end
  end
  return best
end

---@param value any
---@return string
local function show(value)
  if type(value) == "string" then return ("%q"):format(value:sub(1, 40)) end
  return (type(value) == "number" or type(value) == "boolean") and tostring(value) or type(value)
end

---@param option tidepool.Option
---@param caller string
local function is_for(option, caller) return option.calls:find(caller .. " ", 1, true) end

---@param caller string
---@param name any
---@return string
local function explain_unknown(caller, name)
  if type(name) ~= "string" then
    return ("%s takes named options, not a key %s"):format(caller, show(name))
  end
  local names = {}
  for _, option in ipairs(OPTIONS) do
    names[#names + 1] = is_for(option, caller) and option.name or nil
  end
  return ("unknown option '%s' for %s; did you mean '%s'?"):format(
    name,
    caller,
    nearest(name, names)
  )
end

---@param caller string
---@param name any
---@param value any
---@param executor? tidepool.Executor
local function check_one(caller, name, value, executor)
  local option = type(name) == "string" and OPTIONS[name]
  local lack = executor and executor.lacks_options and executor.lacks_options[name]
  if executor and lack then
    core.refuse(("option '%s'"):format(name), "on a " .. executor.noun, lack[1], lack[2])
  elseif not option then
    core.raise_at_caller(explain_unknown(caller, name))
  elseif not is_for(option, caller) then
    local place = option.calls:match "%S+"
    core.raise_at_caller(("option '%s' is for %s, not %s"):format(name, place, caller))
  else
    local rule = executor and executor.noun == "queue" and option.queue_rule or option.rule
    if rule[1](value) then return end
    core.raise_at_caller(("option '%s' must be %s (got %s)"):format(name, rule[2], show(value)))
  end
end

local options = {}

---Returns a copy of `base` with the checked options of `given` laid over it.
---@param caller string as option_table.lua names it
---@param given any
---@param base? table
---@param executor? tidepool.Executor
---@return table
function options.check(caller, given, base, executor)
  if given ~= nil and type(given) ~= "table" and not core.is_shared(given) then
    core.raise_at_caller(("%s takes a table of options (got %s)"):format(caller, show(given)))
  end
  if type(given) == "table" and type(rawget(given, "cpus")) == "function" then
    core.raise_at_caller(("%s is a function of the module: call it with a dot"):format(caller))
  end
  local checked = {}
  for name, value in pairs(base or {}) do
    checked[name] = value
  end
  for name, value in pairs(given or {}) do
    check_one(caller, name, value, executor)
    checked[name] = value
  end
  return checked
end

return options
