-- queue:serve. This loop only moves jobs between servers and the pool, and runs none itself, so no job
-- can keep it from renewing its lease.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Consumer = import "consumer"

local LOOK_EVERY = 0.1 -- at the pool, and at a server that is away
local STALLED_AFTER = 5

---@param consumers tidepool.redis.Consumer[]
---@return integer busy, integer unreported
local function totals(consumers)
  local busy, unreported = 0, 0
  for _, consumer in ipairs(consumers) do
    busy, unreported = busy + consumer.busy, unreported + #consumer.reports
  end
  return busy, unreported
end

---Jobs that wait for other jobs hold their workers, which those may need.
---@param pool tidepool.Pool
---@return boolean
local function do_all_wait_for_jobs(pool)
  local running = pool:tasks "running"
  for _, task in ipairs(running) do
    local wait = task.waiting_for or ""
    if not (wait:find "^task '" or wait == "other tasks") then return false end
  end
  return #running >= pool:options().max_workers
end

---A queue gets a turn only while those before it have nothing.
---@param consumers tidepool.redis.Consumer[]
---@param takes_jobs boolean
---@return number pause, (integer|false)[] descriptors
local function step_all(consumers, takes_jobs)
  local pause, descriptors, is_its_turn = LOOK_EVERY, {}, true
  for _, consumer in ipairs(consumers) do
    consumer.busy_elsewhere, consumer.has_turn = totals(consumers) - consumer.busy, is_its_turn
    if consumer:step(takes_jobs) then pause = math.min(pause, consumer:next_step() - core.now()) end
    is_its_turn = is_its_turn and consumer:is_dry()
    descriptors[#descriptors + 1] = consumer.inbox:descriptor()
    descriptors[#descriptors + 1] = consumer.read_at and consumer.reader.socket:descriptor() or nil
  end
  return pause, descriptors
end

---@param clients tidepool.redis.Client[] the most urgent first
---@param pool tidepool.Pool
---@param settings tidepool.redis.ServeSettings
return function(clients, pool, settings)
  if not core.is_pool(pool) or pool:options().isolation == "none" then
    core.raise_at_caller 'queue:serve takes a pool itself, whose isolation is not "none"'
  end
  local consumers <close> = setmetatable({}, {
    __close = function(all)
      for _, consumer in ipairs(all) do
        consumer:close()
      end
    end,
  })
  for place, client in ipairs(clients) do
    consumers[place] = Consumer.new(client, pool, settings)
  end
  local first, signals = consumers[1], settings.signals
  local was_open, cancel_at, give_up_at = true, math.huge, math.huge
  local completed, looks_for_stall_at = 0, core.now() + STALLED_AFTER
  while true do
    if signals and signals:receive(0) then
      pool:shutdown()
      cancel_at = was_open and core.now() + settings.grace or 0
    end
    if core.now() >= cancel_at then pool:shutdown_now() end
    if was_open and not core.is_open(pool) then
      was_open = false
      for _, consumer in ipairs(consumers) do
        consumer:stop_taking_jobs()
      end
      if signals and totals(consumers) > 0 then
        first:say "stopping once the running jobs have ended"
      end
    end
    local pause, descriptors = step_all(consumers, was_open)
    local busy, unreported = totals(consumers)
    if not was_open and busy == 0 then
      -- Its outcomes are worth waiting for the server, until others may have its jobs anyway.
      give_up_at = math.min(give_up_at, core.now() + first.lease.seconds, cancel_at + 1)
      if unreported == 0 or core.now() >= give_up_at then return end
    end
    if core.now() >= looks_for_stall_at then
      local before = completed
      completed, looks_for_stall_at = pool:stats().completed, core.now() + STALLED_AFTER
      if busy > 0 and completed == before and do_all_wait_for_jobs(pool) then
        looks_for_stall_at = math.huge
        first:say(
          "every job here waits for other jobs, which may need a worker: "
            .. "let queue:when do the waiting"
        )
      end
    end
    descriptors[#descriptors + 1] = signals and signals:pollfd() or nil
    if pause > 0 then native.await(pause, table.unpack(descriptors)) end
  end
end
