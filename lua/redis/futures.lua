-- The methods of an unfinished job's future that need its server. src/bind/future_methods.c calls them.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local Client = import "client"

local futures = {}

---@param future tidepool.Future
---@param id string
---@param place string
---@return string
function futures.status(future, id, place)
  local state = Client.at(place):settle(future, id)
  if future:wait(0) then return future:status() end
  return (state == "scheduled" or state == "running") and state or "queued"
end

---@param future tidepool.Future
---@param id string
---@param place string
---@return boolean
function futures.cancel(future, id, place)
  local is_cancelled = Client.at(place):cancel(id)
  if is_cancelled then core.abandon(future) end
  return is_cancelled
end

return futures
