-- What tidepool keeps resident.
local measure = require "measure"
local tidepool = require "tidepool"

local function resident()
  collectgarbage()
  return measure.memory "VmRSS"
end

local function occupy(pool, count)
  local arrived, gate = tidepool.channel(), tidepool.channel()
  for _ = 1, count do
    pool:submit(function() return arrived:send(true) and gate:receive() end)
  end
  for _ = 1, count do
    arrived:receive()
  end
  return gate
end

local cases = {}

-- Bytes. The futures are dropped.
function cases.queued_task(count)
  local pool <close> = tidepool.single()
  local _ <close> = occupy(pool, 1)
  local before, task = resident(), function(x) return x + 1 end
  for i = 1, count do
    pool:submit(task, i)
    if i % 1000 == 0 then collectgarbage() end
  end
  return (resident() - before) * 1024 / pool:stats().queued
end

-- KiB.
function cases.idle_worker(count)
  local pool, before = tidepool.new { max_workers = count }, resident()
  occupy(pool, count):close()
  pool:wait_idle()
  tidepool.sleep(0.2)
  return (resident() - before) / count
end

-- The rest are MB.
-- What the worker does not share with other processes.
function cases.idle_process()
  local pool = tidepool.single { isolation = "process" }
  for _ = 1, 100 do
    pool:submit(type, 1):get()
  end
  local id = pool:submit(function() return io.open("/proc/self/stat"):read "n" end):get()
  tidepool.sleep(0.2)
  local file <close> = assert(io.open(("/proc/%d/smaps_rollup"):format(id)))
  return file:read("a"):match "Private_Dirty:%s*(%d+)" / 1000
end

function cases.after_keys(count)
  local pool, before, item = tidepool.new { max_workers = 2 }, resident(), 0
  local function items()
    item = item + 1
    return item <= count and item or nil
  end
  for _, ok in pool:with({ key = function(n) return "key " .. n end }):imap(math.abs, items) do
    assert(ok)
  end
  return (resident() - before) / 1000
end

function cases.after_large_task()
  local pool = tidepool.single()
  pool:submit(type, 1):get()
  local before = resident()
  pool
    :submit(function()
      local kept = {}
      while collectgarbage "count" < 500e3 do
        kept[#kept + 1] = { ("x"):rep(#kept % 1000 == 0 and 1e5 or #kept % 3000) }
      end
    end)
    :get()
  tidepool.sleep(0.5)
  return (resident() - before) / 1000
end

function cases.after_burst(count)
  local pool, before = tidepool.new { max_workers = count, keep_alive = 0.1 }, resident()
  occupy(pool, count):close()
  repeat
    tidepool.sleep(0.2)
  until pool:stats().workers == 0
  tidepool.sleep(0.3)
  return (resident() - before) / 1000
end

function cases.shared_readers()
  local rows = {}
  for i = 1, 100000 do
    rows[i] = { id = i, name = ("%040d"):format(i) }
  end
  local shared, pool, futures = tidepool.share(rows), tidepool.new { max_workers = 16 }, {}
  local before, peak_reset = resident(), assert(io.open("/proc/self/clear_refs", "w"))
  assert(peak_reset:write "5" and peak_reset:close())
  for i = 1, 1000 do
    futures[i] = pool:submit(function(first)
      local sum = 0
      for row = first, #shared, 50 do
        sum = sum + #shared[row].name
      end
      return sum
    end, i % 50 + 1)
  end
  for _, sum in ipairs(tidepool.all(futures)) do
    assert(sum == 80000)
  end
  assert(pool:stats().peak_workers == 16 and #rows > 0)
  return (measure.memory "VmHWM" - before) / 1000
end

-- Milliseconds of processor time in one second.
function cases.idle_cpu()
  local pool = tidepool.new { max_workers = 16 }
  occupy(pool, 16):close()
  tidepool.sleep(0.2)
  local before = os.clock()
  tidepool.sleep(1)
  return pool:stats().idle == 16 and (os.clock() - before) * 1000
end

function cases.level()
  local most = 0
  for name in pairs(dofile "spec/fixtures/leaks.lua") do
    local command = "%s -e 'print(dofile(\"spec/fixtures/leaks.lua\").%s())'"
    most = math.max(most, measure.once(command:format(arg[-1], name)))
  end
  return most
end

measure.main(cases, ...)
