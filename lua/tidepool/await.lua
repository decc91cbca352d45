-- tidepool.await: a wait that suspends only its coroutine, under cqueues or luv.
--
-- All of a state's futures share one inbox, and so one descriptor, and each channel has its own. While
-- anything waits on such a source, its loop watches that descriptor and calls the source's `deliver`.
---@type tidepool.Core
local core = ...

---@class tidepool.Waiter
---@field wake function
---@field outcome? table what `receive` gave or raised, or an empty table for a future
---@field has_left? boolean

---@class tidepool.WaitSource
---@field descriptor integer
---@field channel? tidepool.Channel
---@field deliver fun() wakes the waiters that can go on
---@field waiting table<any, { count: integer, stop: function }> by loop

---@class tidepool.Loop
---@field key any
---@field watch fun(source: tidepool.WaitSource): function gives what ends the watching
---@field prepare fun(timeout: number?): function, function, function? what wakes, suspends and cleans up

-- ---- Loops ----

---@param cqueues table
---@param controller table
---@return tidepool.Loop
local function loop_of_cqueues(cqueues, controller)
  local condition = require "cqueues.condition"
  return {
    key = controller,
    watch = function(source)
      local stopped, is_wanted = condition.new(), true
      local readable = { pollfd = source.descriptor, events = "r" }
      controller:wrap(function()
        while is_wanted do
          cqueues.poll(readable, stopped)
          source.deliver()
        end
      end)
      return function()
        is_wanted = false
        stopped:signal()
      end
    end,
    prepare = function(timeout)
      local woken = condition.new()
      return function() woken:signal() end, function() woken:wait(timeout) end
    end,
  }
end

---@param uv table
---@return tidepool.Loop
local function loop_of_luv(uv)
  return {
    key = uv,
    watch = function(source)
      local poll = assert(uv.new_poll(source.descriptor))
      poll:start("r", source.deliver)
      return function() poll:close() end
    end,
    prepare = function(timeout)
      local thread, timer = coroutine.running(), timeout and timeout < 1e12 and uv.new_timer()
      local function wake()
        local ok, err = coroutine.resume(thread)
        if not ok then error(debug.traceback(thread, tostring(err)), 0) end
      end
      if timer then
        uv.update_time()
        timer:start(math.ceil(timeout * 1000) + 1, 0, wake)
      end
      return wake, coroutine.yield, timer and function() timer:close() end or nil
    end,
  }
end

---@return tidepool.Loop?
local function current_loop()
  local loaded = coroutine.isyieldable() and package and package.loaded or {}
  local controller = type(loaded.cqueues) == "table" and loaded.cqueues.running()
  if controller then return loop_of_cqueues(loaded.cqueues, controller) end
  return type(loaded.luv) == "table" and loop_of_luv(loaded.luv) or nil
end

---@param loop tidepool.Loop
---@param source tidepool.WaitSource
---@param waiter tidepool.Waiter
---@param timeout? number
local function suspend(loop, source, waiter, timeout)
  local watch = source.waiting[loop.key] or { count = 0, stop = loop.watch(source) }
  local wake, sleep, clean_up = loop.prepare(timeout)
  waiter.wake, watch.count, source.waiting[loop.key] = wake, watch.count + 1, watch
  local _ <close> = setmetatable({}, {
    __close = function()
      waiter.has_left, watch.count = true, watch.count - 1
      if clean_up then clean_up() end
      if watch.count == 0 then
        source.waiting[loop.key] = nil
        watch.stop()
      end
    end,
  })
  sleep()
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
      if not waiter.has_left then waiter.wake() end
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
      opened, { descriptor = opened:pollfd(), deliver = deliver_futures, waiting = {} }
  end
  if not timeout then local _ <close> = core.note_wait(future) end
  if not waiters_of[future] then waiters_of[inbox:add(future)] = {} end
  local waiter, waiters = {}, waiters_of[future]
  waiters[waiter] = true
  suspend(loop, of_futures, waiter, timeout)
  waiters[waiter] = nil
  if future:wait(0) then return future:get() end
  core.raise_pending(("%s has not finished after %s s"):format(future, timeout))
end

---By descriptor, since two handles may be of one channel.
---@type table<integer, tidepool.WaitSource|{ line: tidepool.Waiter[], first: integer, last: integer }>
local of_channels = setmetatable({}, { __mode = "v" })

---Each value goes to the waiter that came first, and wakes no other.
---@param channel tidepool.Channel
local function source_of(channel)
  local descriptor = channel:pollfd()
  local source = of_channels[descriptor]
  if source and source.channel == channel then return source end
  source =
    { channel = channel, descriptor = descriptor, waiting = {}, line = {}, first = 1, last = 0 }
  function source.deliver()
    while source.first <= source.last do
      local waiter = source.line[source.first]
      local outcome = not waiter.has_left and table.pack(pcall(channel.receive, channel, 0))
      if outcome and outcome[3] == "timeout" then return end
      source.line[source.first], source.first = nil, source.first + 1
      if outcome then
        waiter.outcome = outcome
        waiter.wake()
      end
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
  local source, waiter = source_of(channel), {}
  while source.first <= source.last and source.line[source.first].has_left do
    source.line[source.first], source.first = nil, source.first + 1
  end
  source.last = source.last + 1
  source.line[source.last] = waiter
  suspend(loop, source, waiter, timeout)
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
    local loop = timeout ~= 0 and not (is_future and awaited:wait(0)) and current_loop()
    if loop then return (is_future and await_future or await_value)(loop, awaited, timeout) end
    if is_future then return awaited:get(timeout) end
    return awaited:receive(timeout)
  end,
}
