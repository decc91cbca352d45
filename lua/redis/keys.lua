-- The names of a queue's keys.

---@class tidepool.redis.Keys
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
  return setmetatable(
    { prefix = prefix, ready = prefix .. "ready", failed = prefix .. "failed" },
    Keys
  )
end

---@param id string
---@return string
function Keys:job(id) return self.prefix .. "job:" .. id end

---What a script takes.
---@param ids string[]
---@return string[]
function Keys:with(ids)
  local prefix = self.prefix
  local keys =
    { self.ready, prefix .. "delayed", self.failed, prefix .. "counts", prefix .. "workers" }
  for place, id in ipairs(ids) do
    keys[5 + place] = prefix .. "job:" .. id
  end
  return keys
end

return Keys
