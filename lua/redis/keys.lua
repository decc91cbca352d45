-- The names of a queue's keys.

-- In the order in which script_common.lua takes them.
local OWN = "ready delayed failed counts workers settings ranked taken lines held edges ended none"

---@class tidepool.redis.Keys
---@field own string[]
---@field prefix string
---@field ready string
---@field failed string
local Keys = {}
Keys.__index = Keys

---Escaping keeps one queue's keys from ever being another's.
---@param name string
---@return tidepool.redis.Keys
function Keys.new(name)
  local escaped = name:gsub("[%%{}]", function(byte) return ("%%%02X"):format(byte:byte()) end)
  local prefix = "tidepool:{" .. escaped .. "}:"
  local own = {}
  for word in OWN:gmatch "%S+" do
    own[#own + 1] = prefix .. word
  end
  return setmetatable({ prefix = prefix, own = own, ready = own[1], failed = own[3] }, Keys)
end

---@param key string
---@return string? name of the queue whose `ready` it is
function Keys.name_in(key)
  local escaped = key:match "^tidepool:{([^{}]*)}:ready$"
  return escaped
    and escaped:gsub("%%(%x%x)", function(code) return string.char(tonumber(code, 16)) end)
end

---@param id string
---@return string
function Keys:job(id) return self.prefix .. "job:" .. id end

---What a script takes.
---@param ids string[]
---@return string[]
function Keys:with(ids)
  local keys = table.move(self.own, 1, #self.own, 1, {})
  for place, id in ipairs(ids) do
    keys[#self.own + place] = self.prefix .. "job:" .. id
  end
  return keys
end

return Keys
