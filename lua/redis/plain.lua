-- Encodes values for a queue. A list, or a table whose metatable has no functions, is plain data too.
---@type any, tidepool.redis.Native
local _, native = ...

local DEEPEST = 32 -- past the encoder's own limit, which then refuses it

---@param value table
---@return boolean
local function is_list(value)
  local count = 0
  for key in next, value do
    if math.type(key) ~= "integer" then return false end
    count = count + 1
  end
  return count == rawlen(value)
end

local EMPTY_OBJECT = assert(native.decode "\x91\x80")[1] -- as JSON libraries mark it
local CHANGES_CONTENTS = { "__len", "__pairs", "__tojson", "__jsonorder" }

---A list may lose the methods of its class, since calling one then fails.
---@param value table
---@return boolean
local function is_only_data(value)
  local metatable, has_functions = getmetatable(value), false
  if type(metatable) ~= "table" then return metatable == nil end
  for _, event in ipairs(CHANGES_CONTENTS) do
    if rawget(metatable, event) ~= nil then return false end
  end
  for _, field in next, metatable do
    has_functions = has_functions or type(field) == "function"
  end
  local class = rawget(metatable, "__index")
  if class ~= nil then
    return type(class) == "table" and rawget(class, 1) == nil and is_list(value)
  end
  return not has_functions
end

---@param value any
---@param depth integer
---@param copies table<table, table> so that parts which are shared are walked once
---@return any copy without metatables
---@return string? path to an object
local function strip(value, depth, copies)
  if type(value) ~= "table" or depth > DEEPEST then return value end
  if copies[value] then return copies[value] end
  if not is_only_data(value) then return nil, "" end
  if next(value) == nil and rawget(getmetatable(value) or {}, "__jsontype") == "object" then
    return EMPTY_OBJECT
  end
  local copy = {}
  copies[value] = copy
  for key, item in next, value do
    local plain, path = strip(item, depth + 1, copies)
    if path then
      local is_name = type(key) == "string" and key:find "^[%a_][%w_]*$"
      local shown = (type(key) == "string" or type(key) == "number") and key or type(key)
      return nil, (is_name and ".%s" or "[%s]"):format(tostring(shown):sub(1, 40)) .. path
    end
    copy[key] = plain
  end
  return copy
end

---@param ... any
---@return string? bytes
---@return integer? place
---@return string? problem
---@return string? cause
return function(...)
  local bytes, place, problem, cause = native.encode(...)
  if cause ~= "metatable" then return bytes, place, problem, cause end
  local values, copies = table.pack(...), {}
  for at = 1, values.n do
    local plain, path = strip(values[at], 0, copies)
    if path then return nil, at, problem .. (path ~= "" and " at " .. path or "") end
    values[at] = plain
  end
  return native.encode(table.unpack(values, 1, values.n))
end
