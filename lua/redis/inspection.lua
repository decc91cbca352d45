-- Refuses a server that cannot hold a queue, and warns of one that may lose it.
---@type tidepool.Core
local core = ...

---@type table<string, boolean>
local warned = {}

---@param client tidepool.redis.Client
return function(client)
  local server = client.server
  client:call { "PING" }
  -- A user may be forbidden INFO, and still use a queue.
  local info = server:try { "INFO" } or ""
  if tonumber(info:match "redis_version:(%d+)" or 7) < 7 then
    server:check(nil, "tidepool needs Redis 7.0 or later, or Valkey")
  elseif info:find "_mode:sentinel" then
    server:check(nil, "it is a Sentinel, so its URL starts with redis+sentinel://")
  end
  local risks = {}
  if info:find "aof_enabled:0" then risks[1] = "has appendonly off, so a crash loses jobs" end
  if info:find "maxmemory_policy:volatile" and not info:find "\nmaxmemory:0" then
    risks[#risks + 1] = "may evict results: set its maxmemory-policy to noeviction"
  elseif info:find "maxmemory_policy:allkeys" then
    risks[#risks + 1] = "may evict jobs: set its maxmemory-policy to noeviction"
  end
  local shown = server.address.shown
  if #risks > 0 and not warned[shown] then
    warned[shown] = true
    core.warn(client.pool, ("the server at %s %s"):format(shown, table.concat(risks, ", and ")))
  end
end
