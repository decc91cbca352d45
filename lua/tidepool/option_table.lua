-- Every option: what its value must be, and which calls of a pool and of a queue take it.
---@type tidepool.Core
local core = ...

---A test, and the words for what passes it.
---@alias tidepool.Rule [(fun(value: any): any), string]

---@class tidepool.Option
---@field name string
---@field rule tidepool.Rule
---@field calls string names of calls, each followed by a space
---@field queue_rule? tidepool.Rule where a queue asks for more

local function is_number(value) return type(value) == "number" and value == value end
local function is_whole(value) return type(value) == "number" and math.tointeger(value) end
local function is_limit(value) return is_whole(value) or value == math.huge end
local function is_text(value) return type(value) == "string" end
local function is_name(value) return is_text(value) and not value:find("\0", 1, true) end
local function is_short(value) return is_text(value) and #value <= 1024 end
local function is_flag(value) return type(value) == "boolean" end
local function is_function(value) return type(value) == "function" end

local function is_list_of_names(value)
  if type(value) ~= "table" or #value == 0 then return false end
  for key, item in pairs(value) do
    if math.type(key) ~= "integer" or not is_short(item) then return false end
  end
  return true
end

---@param choices string[]
---@return tidepool.Rule
local function one_of(choices)
  local is_choice = {}
  for _, choice in ipairs(choices) do
    is_choice[choice] = true
  end
  local words = 'one of "' .. table.concat(choices, '", "') .. '"'
  return { function(value) return is_choice[value] end, words }
end

---@param test fun(value: any): any
---@param least number
---@param most number
---@param words string
---@return tidepool.Rule
local function between(test, least, most, words)
  return { function(value) return test(value) and value >= least and value <= most end, words }
end

local ABOVE_ZERO, ANY = 5e-324, math.huge

---The first rules are those that src/pool/options.h names.
---@type table<string, tidepool.Rule>
local RULES = {
  COUNT = between(is_whole, 0, ANY, "a whole number, 0 or more"),
  LIMIT = between(is_limit, 0, ANY, "a whole number, 0 or more, or math.huge"),
  POSITIVE_LIMIT = between(is_limit, 1, ANY, "a whole number, 1 or more, or math.huge"),
  SPAN = between(is_number, 0, ANY, "a number of seconds, 0 or more"),
  POSITIVE_SPAN = between(is_number, ABOVE_ZERO, ANY, "a number of seconds, more than 0"),
  INTEGER = { is_whole, "a whole number" },
  RATE = between(is_number, ABOVE_ZERO, ANY, "a number of starts in a second, more than 0"),
  FRACTION = between(is_number, 0, 1, "a number from 0 to 1"),
  GROWTH = one_of(core.choices "growth"),
  ON_FULL = one_of(core.choices "on_full"),

  POSITIVE_COUNT = between(is_whole, 1, ANY, "a whole number, 1 or more"),
  LEASE = between(is_number, 0.1, 86400, "a number of seconds, from 0.1 to 86400"),
  ISOLATION = one_of(core.choices "isolation"),
  TEXT = { is_text, "a string" },
  NAME = { is_name, "a string with no zero byte" },
  FLAG = { is_flag, "true or false" },
  FUNCTION = { is_function, "a function" },
  CALLABLE = { core.is_callable, "a function" },
  MODULES = { is_list_of_names, "a list of the modules that jobs may name" },
  TABLE = { function(value) return type(value) == "table" or core.is_shared(value) end, "a table" },
  SHORT_NAME = {
    function(value) return is_name(value) and is_short(value) end,
    "a string of up to 1,024 bytes, none of them zero",
  },
  ID = {
    function(id) return is_short(id) or math.type(id) == "integer" or is_function(id) end,
    "an integer, or a string of up to 1,024 bytes, or for a map a function",
  },
  JOB = {
    function(value) return is_function(value) or is_short(value) end,
    "a module's function, or its name",
  },
  REUSE = {
    function(value) return is_flag(value) or value == "until_error" end,
    'true or false, or "until_error"',
  },
  KEY = {
    function(value) return is_text(value) or is_number(value) or is_function(value) end,
    "a string or a number, or for a map a function",
  },
  BATCH = {
    function(value) return is_flag(value) or is_whole(value) and value >= 1 end,
    "a number of items, 1 or more, or true",
  },
  PROGRESS = {
    function(value) return is_flag(value) or is_function(value) end,
    "true, false or a function",
  },
}
RULES.REPEATS = RULES.LIMIT

local NEW, CONFIGURE, WITH = "tidepool.new tidepool.defaults ", "pool:configure ", "pool:with "
local ON_A_QUEUE = "connect queue:with "

---In the order in which they are suggested for a misspelling. Each is also there under its name.
---@type table<integer|string, tidepool.Option>
local options = {}

---@param name string
---@param rule string
---@param calls string
---@param queue_rule? string
local function declare(name, rule, calls, queue_rule)
  options[name] = { name = name, rule = RULES[rule], calls = calls, queue_rule = RULES[queue_rule] }
  options[#options + 1] = options[name]
end

declare("name", "NAME", NEW .. WITH .. ON_A_QUEUE, "SHORT_NAME")
declare("init", "FUNCTION", NEW)
declare("reuse_state", "REUSE", NEW)
declare("sandbox", "FLAG", NEW)
declare("isolation", "ISOLATION", NEW)
declare("on_error", "CALLABLE", NEW)
declare("retry_if", "CALLABLE", NEW .. WITH .. ON_A_QUEUE, "JOB")
declare("key", "KEY", WITH .. "queue:with ")
declare("keep_going", "FLAG", WITH .. ON_A_QUEUE)
declare("ordered", "FLAG", WITH .. ON_A_QUEUE)
declare("window", "POSITIVE_COUNT", WITH .. ON_A_QUEUE)
declare("batch", "BATCH", WITH .. ON_A_QUEUE)
declare("progress", "PROGRESS", WITH .. ON_A_QUEUE)
declare("fixed_delay", "FLAG", WITH .. ON_A_QUEUE)
declare("input", "TEXT", "tidepool.run ")
declare("cwd", "NAME", "tidepool.run ")
declare("env", "TABLE", "tidepool.run ")
declare("skip", "COUNT", "tidepool.lines ")
declare("csv", "FLAG", "tidepool.lines ")
declare("keep_results", "SPAN", ON_A_QUEUE)
declare("paused", "FLAG", "queue:configure ")
declare("id", "ID", "queue:with ")
declare("allow", "MODULES", "queue:serve ")
declare("lease", "LEASE", "queue:serve ")

-- Those that the scheduler acts on are declared beside it, since the C API has them too.
for _, setting in ipairs(core.settings()) do
  local more = setting.is_for_tasks and WITH .. ON_A_QUEUE
    or setting.name == "rate" and "queue:configure "
    or ""
  declare(setting.name, setting.rule, NEW .. CONFIGURE .. more)
end

return options
