-- tidepool.await: a wait that suspends only its coroutine, under cqueues, copas or luv.
--
-- All of a state's futures share one inbox, and so one descriptor, and each channel has its own. While
-- anything waits on such a source, its loop watches that descriptor and calls the source's `deliver`.
---@type tidepool.Core
local core = ...
local loops = core.import "await_loops"

---@class tidepool.Waiter
---@field wake function
---@field outcome? table what `receive` gave or raised, or an empty table for a future
---@field earlier? tidepool.Waiter in its channel's line, which is a ring
---@field later? tidepool.Waiter

---@class tidepool.WaitSource
---@field descriptor integer
---@field deliver fun() wakes the waiters that can go on
---@field watches table<any, tidepool.Watch> by loop

---@param loop tidepool.Loop
---@param source tidepool.WaitSource
---@param waiter tidepool.Waiter
---@param timeout? number
---@param leave fun() takes the waiter off the source
local function suspend(loop, source, waiter, timeout, leave)
  local watch = source.watches[loop.key]
    or { descriptor = source.descriptor, deliver = source.deliver, count = 0 }
  local function close()
    leave()
    watch.count = watch.count - 1
    if watch.count == 0 then
      loop.unwatch(watch)
      source.watches[loop.key] = nil
    end
  end
  source.watches[loop.key], watch.count = watch, watch.count + 1
  local _ <close> = setmetatable({}, { __close = close })
  loop.watch(watch)
  if not loop.sleep(waiter, timeout) then loops.refuse() end
end

-- ---- Sources ----

local inbox, of_futures
---@type table<tidepool.Future, table<tidepool.Waiter, true>>
local waiters_of = {}

local function deliver_futures()
  for future in inbox.take, inbox do
    local waiters = waiters_of[future]
    waiters_of[future] = nil
    for waiter in pairs(waiters) do
      waiter.outcome = {}
      waiter.wake()
    end
  end
end

---@param loop tidepool.Loop
---@param future tidepool.Future
---@param timeout? number
local function await_future(loop, future, timeout)
  if not inbox then
    local opened = core.import("inbox").inbox()
    inbox, of_futures =
      opened, { descriptor = opened:pollfd(), deliver = deliver_futures, watches = {} }
  end
  if not timeout then local _ <close> = core.note_wait(future) end
  if not waiters_of[future] then waiters_of[inbox:add(future)] = {} end
  local waiter, waiters = {}, waiters_of[future]
  waiters[waiter] = true
  suspend(loop, of_futures, waiter, timeout, function() waiters[waiter] = nil end)
  if future:wait(0) then return future:get() end
  core.raise_pending(("%s has not finished after %s s"):format(future, timeout))
end

---By descriptor, since two handles may be of one channel.
---@type table<integer, tidepool.WaitSource|{ channel: tidepool.Channel, line: tidepool.Waiter }>
local of_channels = setmetatable({}, { __mode = "v" })

---@param waiter tidepool.Waiter
local function leave_line(waiter)
  waiter.earlier.later, waiter.later.earlier = waiter.later, waiter.earlier
  waiter.earlier, waiter.later = waiter, waiter
end

---Each value goes to the waiter that came first, and wakes no other.
---@param channel tidepool.Channel
local function source_of(channel)
  local descriptor = channel:pollfd()
  local source = of_channels[descriptor]
  if source and source.channel == channel then return source end
  local line = {}
  line.earlier, line.later = line, line
  source = { channel = channel, descriptor = descriptor, watches = {}, line = line }
  function source.deliver()
    while line.later ~= line do
      local waiter, outcome = line.later, table.pack(pcall(channel.receive, channel, 0))
      if outcome[3] == "timeout" then return end
      leave_line(waiter)
      waiter.outcome = outcome
      waiter.wake()
    end
  end
  of_channels[descriptor] = source
  return source
end

---@param loop tidepool.Loop
---@param channel tidepool.Channel
---@param timeout? number
local function await_value(loop, channel, timeout)
  local value, reason = channel:receive(0)
  if value ~= nil then return value end
  if reason == "closed" then return nil, reason end
  local source = source_of(channel)
  local waiter = { earlier = source.line.earlier, later = source.line }
  waiter.earlier.later, source.line.earlier = waiter, waiter
  suspend(loop, source, waiter, timeout, function() leave_line(waiter) end)
  local outcome = waiter.outcome or { true, nil, "timeout", n = 3 }
  if not outcome[1] then error(outcome[2], 0) end
  return table.unpack(outcome, 2, outcome.n)
end

return {
  ---@param awaited any
  ---@param timeout? number
  await = function(awaited, timeout)
    local is_future = core.is_future(awaited)
    if not is_future and getmetatable(awaited) ~= "tidepool.channel" then
      core.raise_at_caller(
        ("tidepool.await takes a future or a channel (got %s)"):format(type(awaited))
      )
    end
    core.deadline(timeout) -- which checks it
    local loop = (timeout or 1) > 0 and not (is_future and awaited:wait(0)) and loops.current()
    if loop then return (is_future and await_future or await_value)(loop, awaited, timeout) end
    if is_future then return awaited:get(timeout) end
    return awaited:receive(timeout)
  end,
}
