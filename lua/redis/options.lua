-- The options of a queue and of its jobs.
---@type tidepool.Core
local core = ...

---@param list string names
---@return table<string, boolean>
local function set_of(list)
  local set = {}
  for name in list:gmatch "%S+" do
    set[name] = true
  end
  return set
end

local options = {}

---Those that are stored with a job.
options.OF_JOB = set_of "name timeout memory_limit retries retry_delay max_retry_delay retry_jitter"

local OF_MAP = set_of "ordered window progress"

local function is_text(value) return type(value) == "string" and #value <= 1024 end

local function is_list_of_text(value)
  if type(value) ~= "table" or #value == 0 then return false end
  for key, item in pairs(value) do
    if math.type(key) ~= "integer" or not is_text(item) then return false end
  end
  return true
end

---For each call, its own options: a test, and what it asks for.
---@type table<string, table<string, [(fun(value: any): boolean), string]>>
local OWN = {
  connect = {
    name = {
      function(value) return is_text(value) and not value:find "\0" end,
      "a string of up to 1,024 bytes, none of them zero",
    },
    keep_results = {
      function(value) return type(value) == "number" and value > 0 end,
      "a number of seconds, more than 0",
    },
  },
  ["queue:with"] = {
    id = {
      function(value) return is_text(value) or math.type(value) == "integer" end,
      "an integer, or a string of up to 1,024 bytes",
    },
    name = { is_text, "a string of up to 1,024 bytes" },
  },
  ["queue:serve"] = {
    allow = { is_list_of_text, "a list of the modules that jobs may name" },
    lease = {
      function(value) return type(value) == "number" and value >= 0.1 and value <= 86400 end,
      "a number of seconds, from 0.1 to 86400",
    },
  },
}

---Returns a copy of `base` with the checked options of `given` laid over it.
---@param caller "connect"|"queue:with"|"queue:serve"
---@param given any
---@param base? table
---@return table
function options.check(caller, given, base)
  if given ~= nil and type(given) ~= "table" then
    core.raise_at_caller(("%s takes a table of options (got %s)"):format(caller, type(given)))
  end
  local checked = {}
  for name, value in pairs(base or {}) do
    checked[name] = value
  end
  for name, value in pairs(given or {}) do
    local own = OWN[caller][name]
    if own and not own[1](value) then
      core.raise_at_caller(("option '%s' must be %s"):format(name, own[2]))
    elseif caller ~= "queue:serve" and (options.OF_JOB[name] or OF_MAP[name]) then
      core.import("options").check("pool:with", { [name] = value })
    elseif not own then
      core.raise_at_caller(("%s does not take the option '%s'"):format(caller, name))
    end
    checked[name] = value
  end
  return checked
end

return options
