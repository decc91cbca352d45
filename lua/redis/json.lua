-- Plain data as one line of JSON, for the command's --json.

---A byte that is not UTF-8 is written as the Latin-1 character of that number.
---@param text string
---@return string
local function quote(text)
  local function escape(byte) return ("\\u%04x"):format(byte:byte()) end
  return '"' .. text:gsub(utf8.len(text) and '[%c"\\]' or '[%c"\\\128-\255]', escape) .. '"'
end

---@param value any
---@return string
local function encode(value)
  if type(value) == "string" then return quote(value) end
  if type(value) == "boolean" or math.type(value) == "integer" then return tostring(value) end
  if type(value) == "number" and value * 0 == 0 then
    local short = ("%.14g"):format(value)
    return ((tonumber(short) == value and short or ("%.17g"):format(value)):gsub(",", "."))
  end
  if type(value) ~= "table" then return "null" end
  local parts, is_list = {}, not getmetatable(value)
  for key, item in pairs(value) do
    parts[#parts + 1] = quote(tostring(key)) .. ":" .. encode(item)
    is_list = is_list and math.type(key) == "integer" and key >= 1 and key <= #value
  end
  if is_list and #parts == #value then
    for place, item in ipairs(value) do
      parts[place] = encode(item)
    end
    return "[" .. table.concat(parts, ",") .. "]"
  end
  table.sort(parts)
  return "{" .. table.concat(parts, ",") .. "}"
end

return encode
