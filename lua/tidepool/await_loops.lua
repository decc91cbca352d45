-- The event loops under which tidepool.await suspends a coroutine.
---@type tidepool.Core
local core = ...

---A stop may come between any two instructions, so `watch` and `unwatch` are safe to repeat.
---@class tidepool.Loop
---@field key any
---@field watch fun(watch: tidepool.Watch) has `watch.deliver` called while the descriptor is readable
---@field unwatch fun(watch: tidepool.Watch)
---@field sleep fun(waiter: tidepool.Waiter, timeout: number?): boolean sets `waiter.wake`, and suspends. False if something else has resumed it

---@class tidepool.Watch
---@field descriptor integer
---@field deliver fun()
---@field count integer of its waiters
---@field handle? any the loop's own

local NOT_THE_LOOP = "tidepool.await has suspended a coroutine that its event loop does not run, "
  .. "such as a generator: use future:get() or channel:receive() there"

local function refuse() core.raise_at_caller(NOT_THE_LOOP) end

---A generator's loop would take a yield of nothing for its end.
---@param stand_in table
---@return table
local function as_unusable(stand_in)
  local metatable = { __name = "tidepool.await's yield", __transfer = refuse }
  for event in ("newindex call len concat lt le add sub mul div idiv mod pow unm"):gmatch "%S+" do
    metatable["__" .. event] = refuse
  end
  return setmetatable(stand_in, metatable)
end

---@param clean_up function
---@return table
local function on_leaving(clean_up) return setmetatable({}, { __close = clean_up }) end

---@param cqueues table
---@param controller table
---@return tidepool.Loop
local function loop_of_cqueues(cqueues, controller)
  local condition = require "cqueues.condition"
  return {
    key = controller,
    watch = function(watch)
      if watch.handle then return end
      local stopped, readable = condition.new(), { pollfd = watch.descriptor, events = "r" }
      controller:wrap(function()
        while watch.handle == stopped do
          cqueues.poll(readable, stopped)
          watch.deliver()
        end
      end)
      watch.handle = stopped
    end,
    unwatch = function(watch)
      if watch.handle then watch.handle:signal() end
      watch.handle = nil
    end,
    sleep = function(waiter, timeout)
      local woken, deadline = condition.new(), cqueues.monotime() + (timeout or math.huge)
      function waiter.wake() woken:signal() end
      woken:wait(timeout)
      return waiter.outcome ~= nil or cqueues.monotime() >= deadline
    end,
  }
end

local SUSPENDED = as_unusable {}

---@param uv table
---@return tidepool.Loop
local function loop_of_luv(uv)
  return {
    key = uv,
    watch = function(watch)
      if not watch.handle or watch.handle:is_closing() then
        watch.handle = assert(uv.new_poll(watch.descriptor))
      end
      watch.handle:start("r", watch.deliver)
    end,
    unwatch = function(watch)
      if watch.handle and not watch.handle:is_closing() then watch.handle:close() end
    end,
    sleep = function(waiter, timeout)
      local thread, timer = coroutine.running(), timeout and timeout < 1e12 and uv.new_timer()
      local _ <close> = on_leaving(function() return timer and timer:close() end)
      function waiter.wake()
        local ok, err = coroutine.resume(thread, waiter)
        if not ok then error(debug.traceback(thread, tostring(err)), 0) end
      end
      if timer then
        uv.update_time()
        timer:start(math.ceil(timeout * 1000) + 1, 0, waiter.wake)
      end
      return coroutine.yield(SUSPENDED) == waiter
    end,
  }
end

---@type tidepool.InboxFields?, tidepool.Pool?
local never_readable, timers

---Every release of copas can wait for what `select` takes, and some for nothing else. False if it
---is resumed before the loop has seen that.
---@param copas table
---@param descriptor integer
---@param is_ready fun(): boolean ends the wait, though there is nothing to read
---@return boolean
local function wait_as_a_socket(copas, descriptor, is_ready)
  local socket, has_waited, was_polled = { dirty = is_ready, close = is_ready }, false, false
  function socket.getfd()
    was_polled = true
    return descriptor
  end
  function socket.receive()
    if has_waited then return "" end
    has_waited = true
    return nil, "timeout"
  end
  copas.receive(as_unusable(socket), 1)
  return was_polled
end

---@param copas table
---@return tidepool.Loop
local function loop_of_copas(copas)
  return {
    key = copas,
    watch = function(watch)
      if watch.handle then return end
      local handle = {}
      local function is_unwanted() return watch.handle ~= handle end
      watch.handle = handle
      copas.addthread(function()
        while not is_unwanted() and wait_as_a_socket(copas, watch.descriptor, is_unwanted) do
          watch.deliver()
        end
      end)
    end,
    unwatch = function(watch) watch.handle = nil end,
    sleep = function(waiter, timeout)
      local is_woken, timer = false, nil
      function waiter.wake() is_woken = true end
      if timeout and timeout < 1e12 then
        timers = timers or core.create { name = "await", max_workers = 1, keep_alive = 1 }
        timer = timers:after(timeout, math.abs, 0)
        copas.addthread(function()
          pcall(core.import("await").await, timer)
          waiter.wake()
        end)
      end
      local _ <close> = timer and on_leaving(function() timer:cancel() end)
      never_readable = never_readable or core.import("inbox").inbox()
      while not is_woken do
        local descriptor = never_readable --[[@as tidepool.Inbox]]:pollfd()
        if not wait_as_a_socket(copas, descriptor, function() return is_woken end) then
          return false
        end
      end
      return true
    end,
  }
end

---It does not tell which coroutines are its own, but it has resumed them from the main thread.
---@param copas table
---@return boolean
local function is_under_copas(copas)
  local main, source =
    debug.getregistry()[_VERSION == "Lua 5.4" and 1 or 3], debug.getinfo(copas.step, "S").source
  for level = 0, math.huge do
    local frame = debug.getinfo(main, level, "S")
    if not frame or frame.source == source then return frame ~= nil end
  end
  return false
end

local loops = { refuse = refuse }

---@return tidepool.Loop?
function loops.current()
  local loaded = coroutine.isyieldable() and package and package.loaded or {}
  local controller = type(loaded.cqueues) == "table" and loaded.cqueues.running()
  if controller then return loop_of_cqueues(loaded.cqueues, controller) end
  if type(loaded.copas) == "table" and is_under_copas(loaded.copas) then
    return loop_of_copas(loaded.copas)
  end
  return type(loaded.luv) == "table" and loop_of_luv(loaded.luv) or nil
end

return loops
