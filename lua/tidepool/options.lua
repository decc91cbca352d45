-- Checks option tables, so that the C side reads only good values.
---@type tidepool.Core
local core = ...

---@alias tidepool.Rule { wants: string, accepts: fun(value: any): boolean }

---@param value any
---@return boolean
local function is_whole(value) return type(value) == "number" and math.tointeger(value) ~= nil end

---@param least integer
---@param may_be_huge boolean
---@return tidepool.Rule
local function count(least, may_be_huge)
  return {
    wants = ("a whole number, %d or more%s"):format(least, may_be_huge and ", or math.huge" or ""),
    accepts = function(value)
      return is_whole(value) and value >= least or may_be_huge and value == math.huge
    end,
  }
end

---@param may_be_zero boolean
---@return tidepool.Rule
local function seconds(may_be_zero)
  return {
    wants = "a number of seconds, " .. (may_be_zero and "0 or more" or "more than 0"),
    accepts = function(value)
      return type(value) == "number" and (value > 0 or may_be_zero and value == 0)
    end,
  }
end

---@param ... string
---@return tidepool.Rule
local function one_of(...)
  local choices = {}
  for _, choice in ipairs { ... } do
    choices[choice] = true
  end
  return {
    wants = 'one of "' .. table.concat({ ... }, '", "') .. '"',
    accepts = function(value) return choices[value] == true end,
  }
end

---@param wants string
---@param kind string
---@param other_kind? string
---@return tidepool.Rule
local function of_type(wants, kind, other_kind)
  return {
    wants = wants,
    accepts = function(value) return type(value) == kind or type(value) == other_kind end,
  }
end

local flag = of_type("true or false", "boolean")

---@type table<string, tidepool.Rule>
local rules = {
  name = {
    wants = "a string with no zero byte",
    accepts = function(value) return type(value) == "string" and not value:find("\0", 1, true) end,
  },
  min_workers = count(0, false),
  max_workers = count(1, true),
  keep_alive = seconds(true),
  growth = one_of("idle_first", "spawn_first", "queue_first"),
  queue_limit = count(0, true),
  on_full = one_of("block", "reject", "caller", "drop_oldest", "drop_new"),
  init = of_type("a function", "function"),
  reuse_state = flag,
  sandbox = flag,
  timeout = seconds(false),
  memory_limit = count(1, true),
  priority = { wants = "a whole number", accepts = is_whole },
  retries = count(0, true),
  retry_delay = seconds(true),
  ordered = flag,
  window = count(1, false),
  progress = of_type("true, false or a function", "boolean", "function"),
  fixed_delay = flag,
}

local per_task = " timeout memory_limit priority retries retry_delay "
local live = " min_workers max_workers keep_alive growth queue_limit on_full" .. per_task

---@type table<string, string>
local accepted_by = {
  ["tidepool.new"] = " name init reuse_state sandbox" .. live,
  ["pool:configure"] = live,
  ["pool:with"] = " name ordered window progress fixed_delay" .. per_task,
}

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
---@param names string
---@return string
local function nearest(typed, names)
  typed = typed:sub(1, 40):lower()
  local best, least = "", math.huge
  for name in names:gmatch "%S+" do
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

---@param name any
---@param caller string
local function refuse_name(name, caller)
  if type(name) ~= "string" then
    core.complain(("%s takes named options, not a key %s"):format(caller, show(name)))
  elseif rules[name] then
    local place = accepted_by["tidepool.new"]:find(" " .. name .. " ", 1, true) and "tidepool.new"
    core.complain(("option '%s' is for %s, not %s"):format(name, place or "pool:with", caller))
  end
  local suggestion = nearest(name, accepted_by[caller])
  core.complain(("unknown option '%s' for %s; did you mean '%s'?"):format(name, caller, suggestion))
end

local options = {}

---Returns a copy of `base` with the checked options of `given` laid over it.
---@param caller "tidepool.new"|"pool:configure"|"pool:with"
---@param given any
---@param base? table
---@return table
function options.check(caller, given, base)
  if given ~= nil and type(given) ~= "table" and not core.is_shared(given) then
    core.complain(("%s takes a table of options (got %s)"):format(caller, show(given)))
  end
  if type(given) == "table" and type(rawget(given, "cpus")) == "function" then
    core.complain(("%s is a function of the module: call it with a dot"):format(caller))
  end
  local checked = {}
  for name, value in pairs(base or {}) do
    checked[name] = value
  end
  for name, value in pairs(given or {}) do
    local rule = rules[name]
    if not rule or not accepted_by[caller]:find(" " .. name .. " ", 1, true) then
      refuse_name(name, caller)
    elseif not rule.accepts(value) then
      core.complain(("option '%s' must be %s (got %s)"):format(name, rule.wants, show(value)))
    end
    checked[name] = value
  end
  return checked
end

return options
