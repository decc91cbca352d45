-- The methods of an unfinished job's future that need its server. src/bind/future.c calls them.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Client, outcomes = import "client", import "outcomes"

local futures = {}

---@param future tidepool.Future
---@param id string
---@param place string
---@return string
function futures.status(future, id, place)
  local client = Client.at(place)
  local state, bytes =
    table.unpack(client:call { "HMGET", client.keys:job(id), "state", "outcome" })
  if outcomes.resolve(future, state, bytes) then return future:status() end
  return (state == "scheduled" or state == "running") and state or "queued"
end

---@param future tidepool.Future
---@param id string
---@param place string
---@return boolean
function futures.cancel(future, id, place)
  local token = native.encode(native.random_name()) --[[@as string]]
  local is_cancelled = Client.at(place):run("cancel", { id }, { token }) == 1
  if is_cancelled then core.abandon(future) end
  return is_cancelled
end

return futures
