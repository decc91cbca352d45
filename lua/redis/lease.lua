-- A consumer's hold on its jobs. It also takes jobs back from dead consumers.
---@type tidepool.Core, tidepool.redis.Native
local core, native = ...

---@class tidepool.redis.Lease
---@field client tidepool.redis.Client
---@field seconds number
---@field consumer string its name, which ends in its lease, in milliseconds
---@field given_up string[] ids of jobs that have lost their consumers too often
---@field next_sweep number
---@field beat_at number
---@field steady_since number since when its beats have come without a break
local Lease = {}
Lease.__index = Lease

---@param client tidepool.redis.Client
---@param seconds number
---@return tidepool.redis.Lease
function Lease.new(client, seconds)
  local consumer = ("%s:%s:%d"):format(
    native.process_name(),
    native.random_name():sub(1, 8),
    math.ceil(seconds * 1000)
  )
  return setmetatable({
    client = client,
    seconds = seconds,
    consumer = consumer,
    given_up = {},
    next_sweep = 0,
    beat_at = -math.huge,
    steady_since = 0,
  }, Lease)
end

---@param name string a consumer's
---@return string
function Lease.shown_name(name) return core.label(name:match "^(.*):%x+:%d+$" or name) end

---@param items table[] entries of a stream
---@return string[] ids
---@return string[] entries one for each id, and then those that have no job
function Lease.split(items)
  local ids, entries, others = {}, {}, {}
  for _, item in ipairs(items) do
    local id = item[2] and item[2][1] == "job" and item[2][2]
    table.insert(id and entries or others, item[1])
    ids[#ids + 1] = id or nil
  end
  return ids, table.move(others, 1, #others, #entries + 1, entries)
end

---Gives the entries that have been delivered to a consumer and not ended, some at a time.
---@param consumer string
---@return fun(): table[]?
function Lease:delivered_to(consumer)
  local arguments = { consumer, 0, 0 }
  return function()
    local items = self.client:run("delivered", {}, arguments)
    for _, item in ipairs(items) do
      local taken = item[1]:match "^t(.*)"
      arguments[taken and 3 or 2] = taken or item[1]
    end
    return #items > 0 and items or nil
  end
end

---@param consumer string this one, when it leaves, or one that seems dead
function Lease:take_back_from(consumer)
  local next_items = self:delivered_to(consumer)
  repeat
    local ids, entries = Lease.split(next_items() or {})
    local arguments =
      table.move(entries, 1, #entries, 3, { consumer, consumer == self.consumer and 1 or 0 })
    local failed = self.client:run("recover", ids, arguments)
    table.move(failed or {}, 1, #(failed or {}), #self.given_up + 1, self.given_up)
  until not failed or #entries == 0
end

---Renews the lease.
---@param jobs tidepool.redis.Job[] those that it holds
---@return tidepool.redis.Job[] lost
function Lease:beat(jobs)
  local client, now, longest_pause = self.client, core.now(), math.min(self.seconds / 3, 6)
  local sweeps, restarts = now >= self.next_sweep, client.server.restarts
  local ids, arguments, lost =
    {}, { self.consumer, math.ceil(self.seconds * 1000), sweeps and 1 or 0 }, {}
  for place, job in ipairs(jobs) do
    ids[place], arguments[place + 3] = job.id, job.entry
  end
  local places, dead = table.unpack(client:run("beat", ids, arguments))
  for index, place in ipairs(places) do
    lost[index] = jobs[place]
  end

  -- Leases run out while the server is away too. Their consumers get a whole one to come back.
  now = core.now()
  if now - self.beat_at > 2 * longest_pause or restarts ~= client.server.restarts then
    self.steady_since = now
  end
  for _, consumer in ipairs(dead) do
    local its_lease = (tonumber(consumer:match "%d+$") or 0) / 1000
    if now - self.steady_since >= math.min(its_lease, 86400) then self:take_back_from(consumer) end
  end

  self.beat_at, self.next_sweep = now, sweeps and now + longest_pause or self.next_sweep
  return lost
end

return Lease
