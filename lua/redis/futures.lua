-- The methods of an unfinished job's future that need its server. src/bind/future.c calls them.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Client, outcomes = import "client", import "outcomes"

local LAST_NOTICE, SHORT_PATIENCE = 1, 0.1 -- seconds

local futures = {}

---@param future tidepool.Future
---@param id string
---@param place string
---@return string
function futures.status(future, id, place)
  local client = Client.at(place)
  local state, bytes =
    table.unpack(client:call { "HMGET", client.keys:job(id), "state", "outcome" })
  if not state and client:call { "EXISTS", client.keys:job(id) } == 0 then
    future:wait(LAST_NOTICE) -- a job that is not kept is deleted as its outcome is sent
    outcomes.fail_as_gone(future, id)
  end
  if outcomes.resolve(future, state, bytes) or future:wait(0) then return future:status() end
  return (state == "scheduled" or state == "running") and state or "queued"
end

---@param future tidepool.Future
---@param id string
---@param place string
---@return boolean
function futures.cancel(future, id, place)
  local token = native.encode(native.random_name()) --[[@as string]]
  local client = Client.at(place)
  local is_cancelled = client:run("cancel", { id }, { token }) == 1
  if is_cancelled then core.abandon(future) end
  return is_cancelled
end

---For a caller whose own time has run out. False if the server does not answer at once.
---@param future tidepool.Future
---@param id string
---@param place string
---@return boolean
function futures.cancel_soon(future, id, place)
  local server = Client.at(place).server
  local patience = server.patience
  server.patience = SHORT_PATIENCE
  local has_answered = pcall(futures.cancel, future, id, place)
  server.patience = patience
  return has_answered
end

return futures
