-- tidepool's side of each comparison. Each case gives seconds for one unit of work.
local measure = require "measure"
local tidepool = require "tidepool"
local work = require "work"
local now = tidepool.now

local function increment(x) return x + 1 end

local function submit_all(pool, count, task)
  local futures, sum = {}, 0
  for i = 1, count do
    futures[i] = pool:submit(task, i)
  end
  for i = 1, count do
    sum = sum + futures[i]:get()
  end
  assert(sum == count * (count + 3) // 2)
end

local function timed(count, body, ...)
  local began = now()
  body(...)
  return (now() - began) / count
end

local function median(samples)
  table.sort(samples)
  return samples[#samples // 2]
end

local cases = {}

function cases.tiny(count, workers, reuse)
  local pool = tidepool.new { max_workers = workers, reuse_state = reuse == "reuse" }
  return timed(count, submit_all, pool, count, increment)
end

function cases.closures(count)
  local pool = tidepool.new { max_workers = 2 }
  return timed(count, function()
    local futures, sum = {}, 0
    for i = 1, count do
      futures[i] = pool:submit(function() return i + 1 end)
    end
    for i = 1, count do
      sum = sum + futures[i]:get()
    end
    assert(sum == count * (count + 3) // 2)
  end)
end

function cases.subtasks(count)
  local pool = tidepool.new { max_workers = 2 }
  local function split(i)
    return pool:submit(function() return i + 1 end):get()
  end
  return timed(count, submit_all, pool, count, split)
end

local function new_counter()
  local count = 0
  local function add(_, amount)
    count = count + amount
    return count
  end
  return { add = add }
end

function cases.actor_round_trip(count)
  local counter = tidepool.new({ max_workers = 2 }):actor(new_counter)
  return timed(count, function()
    for i = 1, count do
      assert(counter:call("add", 1):get() == i)
    end
  end)
end

local function make_actors(pool, count)
  local actors = {}
  for i = 1, count do
    actors[i] = pool:actor(new_counter)
  end
  pool:wait_idle()
  return actors
end

-- With "weigh", KB for each.
function cases.new_actors(count, weigh)
  local pool, before = tidepool.single(), measure.memory "VmRSS"
  local began = now()
  local actors = make_actors(pool, count)
  return (weigh and 1.024 * (measure.memory "VmRSS" - before) or now() - began) / #actors
end

function cases.many_actors(count)
  local actors, calls = make_actors(tidepool.new { max_workers = 2 }, count), 200000
  return timed(calls, function()
    for round = 0, calls // 1000 - 1 do
      local futures = {}
      for i = 1, 1000 do
        futures[i] = actors[(round * 1000 + i) * 7919 % count + 1]:call("add", 1)
      end
      assert(#tidepool.all(futures) == 1000)
    end
  end)
end

function cases.awaiting(count)
  local pool, loop, sum = tidepool.new { max_workers = 2 }, require("cqueues").new(), 0
  local function wait_for(i)
    local value = tidepool.await(pool:submit(increment, i))
    sum = sum + value - i
  end
  return timed(100000, function()
    for _ = 1, 100000 // count do
      for i = 1, count do
        loop:wrap(wait_for, i)
      end
      assert(loop:loop())
    end
    assert(sum == 100000)
  end)
end

function cases.map(count)
  local pool, items = tidepool.new { max_workers = 2 }, {}
  for i = 1, count do
    items[i] = i
  end
  local began = now()
  local results = pool:map(increment, items)
  local time = now() - began
  for i = 1, count do
    assert(results[i] == i + 1)
  end
  return time / count
end

function cases.round_trip(count)
  local pool = tidepool.new { max_workers = 2 }
  return timed(count, function()
    for i = 1, count do
      assert(pool:submit(increment, i):get() == i + 1)
    end
  end)
end

function cases.modules_by_init(count)
  local pool = tidepool.new { max_workers = 2, init = load(work.MODULES) }
  return timed(count, submit_all, pool, count, function(x) return require "pl.List" and x + 1 end)
end

function cases.modules_by_upvalue(count)
  local pool, json, List, stringx = tidepool.new { max_workers = 2 }, load(work.MODULES)()
  return timed(
    count,
    submit_all,
    pool,
    count,
    function(x) return json and List and stringx and x + 1 end
  )
end

function cases.records(count, repeats)
  local pool, records, back = tidepool.new { max_workers = 2 }, work.records(count), nil
  local time = timed(repeats, function()
    for _ = 1, repeats do
      back = pool:submit(function(list) return list end, records):get()
    end
  end)
  work.check_records(back, count)
  return time
end

function cases.heavy(kind, timeout, isolation)
  local pool, futures =
    tidepool.new { max_workers = 2, timeout = timeout, isolation = isolation }, {}
  return timed(1, function()
    for i = 1, work.HEAVY_TASKS do
      futures[i] = pool:submit(load(work.heavy[kind][1]))
    end
    for _, answer in ipairs(tidepool.all(futures)) do
      assert(answer == work.heavy[kind][2])
    end
  end)
end

function cases.sleepers(count)
  local pool, futures = tidepool.new { max_workers = count }, {}
  return timed(1, function()
    for i = 1, count do
      futures[i] = pool:submit(tidepool.sleep, 0.1)
    end
    tidepool.all(futures)
  end)
end

function cases.cancel(count)
  local pool, started, samples = tidepool.single(), tidepool.channel(), {}
  local function spin()
    started:send(true)
    repeat
    until false
  end
  for i = 1, count do
    local future = pool:submit(spin)
    started:receive()
    samples[i] = timed(1, function() assert(future:cancel() and future:wait()) end)
  end
  return median(samples)
end

function cases.channel_round_trip(count)
  local there, back = tidepool.channel(), tidepool.channel()
  local pool <close> = tidepool.single()
  pool:submit(function()
    for value in there:each() do
      back:send(value + 1)
    end
  end)
  local _ <close> = there
  return timed(count, function()
    for i = 1, count do
      there:send(i)
      assert(back:receive() == i + 1)
    end
  end)
end

function cases.channel_stream(count)
  local channel, sum = tidepool.channel(), 0
  return timed(count, function()
    tidepool.single():submit(function()
      local _ <close> = channel
      for i = 1, count do
        channel:send(i)
      end
    end)
    for value in channel:each() do
      sum = sum + value
    end
    assert(sum == count * (count + 1) // 2)
  end)
end

function cases.imap(count)
  local pool, item, sum = tidepool.new { max_workers = 2 }, 0, 0
  return timed(count, function()
    for _, _, value in
      pool:imap(increment, function()
        item = item + 1
        return item <= count and item or nil
      end)
    do
      sum = sum + value
    end
    assert(sum == count * (count + 3) // 2)
  end)
end

function cases.imap_peak(count) return cases.imap(count) and measure.memory "VmHWM" end

-- About 20 MB either way: words with their counts, or a list of numbers.
function cases.lookup(keyed, form)
  local size, plain, keys = keyed == "words" and 300000 or 1300000, {}, {}
  math.randomseed(1)
  for i = 1, size do
    plain[keyed == "words" and "word" .. i or i] = i
  end
  for i = 1, 1000000 do
    keys[i] = keyed == "words" and "word" .. math.random(size) or math.random(size)
  end
  local source = form == "shared" and tidepool.share(plain) or plain
  return timed(#keys, function()
    local sum = 0
    for i = 1, #keys do
      sum = sum + source[keys[i]]
    end
    assert(sum > #keys)
  end)
end

function cases.queued(count)
  local pool, gate = tidepool.new { max_workers = 2 }, tidepool.channel()
  for _ = 1, 2 do
    pool:submit(function() gate:receive() end)
  end
  return timed(count, function()
    for i = 1, count do
      pool:submit(increment, i)
    end
    gate:close()
    pool:wait_idle()
    assert(pool:stats().completed == count + 2)
  end)
end

-- Processor time, since the delays themselves are not work.
function cases.timers(count)
  local pool, began = tidepool.new { max_workers = 2 }, os.clock()
  local first_due = now() + count * 8e-6 -- long enough to schedule them all
  math.randomseed(1)
  for i = 1, count do
    pool:after(math.max(0, first_due + math.random() * count * 1e-6 - now()), increment, i)
  end
  assert(pool:stats().scheduled > count * 0.9)
  pool:close()
  assert(pool:stats().completed == count)
  return (os.clock() - began) / count
end

function cases.submitters(count, submitters)
  local pool, outside, futures = tidepool.new { max_workers = 2 }, tidepool.fixed(submitters), {}
  return timed(count, function()
    for i = 1, submitters do
      futures[i] = outside:submit(submit_all, pool, count // submitters, increment)
    end
    tidepool.all(futures)
  end)
end

function cases.combinator(count)
  local pool, futures = tidepool.new { max_workers = 2 }, {}
  for i = 1, count do
    futures[i] = pool:submit(increment, i)
  end
  return timed(count, function() assert(tidepool.all(futures)[count] == count + 1) end)
end

-- With `compiles`, each task gives `re` a pattern as text, which a kept state has compiled already.
function cases.four_modules(count, compiles, how)
  local json, re, stringx, lfs = require "cjson", require "re", require "pl.stringx", require "lfs"
  local pool = tidepool.new { max_workers = 2, reuse_state = how == "reuse" }
  if how == "configured" then
    json.encode_number_precision(6)
    json.encode_sparse_array(true)
    stringx.import()
    re.updatelocale()
    function stringx.quote(text) return "'" .. text .. "'" end
    lfs.ROOT = "."
  end
  return timed(count, submit_all, pool, count, function(x)
    local text = stringx.strip(" " .. json.encode { x } .. " ")
    local is_list = compiles == "text" and re.match(text, "'[' [0-9]+ ']'")
      or re.match(text, require("lpeg").P "[")
    return is_list and lfs.attributes(".", "mode") and x + 1
  end)
end

function cases.changed_field(count, changes)
  local http, pool, futures = require "socket.http", tidepool.new { max_workers = 2 }, {}
  local function read() return http.TIMEOUT end
  return timed(count, function()
    for i = 1, count do
      if changes then http.TIMEOUT = i end
      futures[i] = pool:submit(read)
    end
    for i = 1, count do
      assert(futures[i]:get() == (changes and i or http.TIMEOUT))
    end
  end)
end

function cases.required_in_task(count, how, is_loaded)
  if is_loaded then require "dkjson" end
  local pool = tidepool.new { max_workers = 2, reuse_state = how == "reuse" }
  return timed(count, submit_all, pool, count, function(x) return require "dkjson" and x + 1 end)
end

-- It requires pl.List as it runs.
function cases.split(count, how)
  local stringx = require "pl.stringx"
  if how == "cured" then require "pl.List" end
  local pool = tidepool.new { max_workers = 2, reuse_state = how == "reuse" }
  return timed(count, submit_all, pool, count, function(x) return #stringx.split "a" + x end)
end

function cases.module_with_clock(count, reads)
  local source =
    "local M = { started = %s } function M.increment(x) return x + 1, M.started end return M"
  package.preload.settings = load(source:format(reads and "os.time()" or "0"))
  local settings, pool = require "settings", tidepool.new { max_workers = 2 }
  return timed(count, submit_all, pool, count, function(x) return (settings.increment(x)) end)
end

function cases.helpers(count, scope)
  local source = [[
    $ STEP = 1
    $ function clamp(x) return math.max(x, 0) end
    $ function add(x, y) return clamp(x) + y end
    $ function next_of(x) return add(x, STEP) end
    return function(x) return next_of(x) end]]
  local task = load((source:gsub("%$", scope == "local" and scope or "")))()
  return timed(count, submit_all, tidepool.new { max_workers = 2 }, count, task)
end

function cases.global_futures(count)
  local source = [[
    pool, count = ...
    function next_of(x) return math.abs(x) + 1 end
    futures = {}
    for i = 1, count do futures[i] = pool:submit(function(x) return next_of(x) end, i) end
    for i = 1, count do assert(futures[i]:get() == i + 1) end]]
  return timed(count, load(source), tidepool.new { max_workers = 2 }, count)
end

-- dkjson, as a searcher finds it in memory, or else from its file.
function cases.module_from(count, place, is_required_by_task)
  if place == "memory" then
    local file <close> = assert(io.open((assert(package.searchpath("dkjson", package.path)))))
    local texts = { dkjson = file:read "a" }
    table.insert(
      package.searchers,
      2,
      function(name) return texts[name] and load(texts[name], "=" .. name) end
    )
  end
  local json, pool = require "dkjson", tidepool.new { max_workers = 2 }
  local task = is_required_by_task and function(x) return require "dkjson" and x + 1 end
    or function(x) return json.null and x + 1 end
  return timed(count, submit_all, pool, count, task)
end

function cases.matrix(size)
  local pool, indices = tidepool.new { max_workers = 2 }, {}
  local multiply = work.multiplier(work.matrix(size), work.matrix(size))
  for i = 1, size do
    indices[i] = i
  end
  local began = now()
  local rows = pool:map(multiply, indices)
  local time = now() - began
  assert(rows[size][size] == multiply(size)[size])
  return time
end

function cases.luacheck()
  local pool, files, check = tidepool.new { max_workers = 2 }, work.lua_files(), work.checker()
  local began = now()
  local warnings = pool:map(check, files)
  local time = now() - began
  assert(#warnings == #files and warnings[1] == check(files[1]))
  return time
end

-- Gives seconds, or with `weighs` bytes, for each.
function cases.returned(count, kind, weighs)
  local Dog, pool, ids = require "pl.class"(), tidepool.new { max_workers = 2 }, {}
  function Dog:_init(id)
    self.id, self.name = id, "dog " .. id
  end
  function Dog:speak() return self.name .. " says woof" end
  for i = 1, count do
    ids[i] = i
  end
  local make = kind == "objects" and function(id) return Dog(id) end
    or function(id) return { id = id, name = "dog " .. id } end
  collectgarbage()
  local before, began = collectgarbage "count", now()
  local dogs = pool:map(make, ids)
  local time = now() - began
  collectgarbage()
  assert(dogs[count].id == count and (kind ~= "objects" or dogs[count]:is_a(Dog)))
  return (weighs and (collectgarbage "count" - before) * 1024 or time) / count
end

function cases.store_add(count)
  local pool, store = tidepool.new { max_workers = 2 }, tidepool.store()
  return timed(count, function()
    pool:map(function()
      for _ = 1, count // 2 do
        store:add "hits"
      end
    end, { 1, 2 })
    assert(store:get "hits" == count)
  end)
end

-- With `loaded`, a module of 100,000 fields and 1,000 small ones are there, unused.
local function load_unused(loaded)
  for number = 1, loaded and 1001 or 0 do
    package.preload["unused" .. number] = function()
      local module = {}
      for field = 1, number == 1 and 100000 or 3 do
        module["field" .. field] = field % 2 == 0 and {} or function() return field end
      end
      return module
    end
    require("unused" .. number)
  end
  collectgarbage()
end

function cases.objects(count, loaded)
  local pool, Point, points = tidepool.new { max_workers = 2 }, {}, {}
  Point.__index = Point
  function Point:twice() return 2 * self.x end
  for i = 1, count do
    points[i] = setmetatable({ x = i }, Point)
  end
  load_unused(loaded)
  return timed(count, function() assert(pool:map(Point.twice, points)[count] == 2 * count) end)
end

function cases.table_messages(count, loaded)
  local channel = tidepool.channel()
  load_unused(loaded)
  return timed(count, function()
    for i = 1, count do
      channel:send { i }
      assert(channel:receive()[1] == i)
    end
  end)
end

function cases.close(others)
  local kept = {}
  for i = 1, others do
    kept[i] = tidepool.new()
  end
  kept.closed = tidepool.new()
  kept.closed:submit(tidepool.sleep, 0.1)
  return timed(1, function() kept.closed:close() end)
end

-- The first task waits until all are submitted, so that all of them wait.
function cases.chain(count)
  local pool, start = tidepool.new { max_workers = 2 }, tidepool.channel()
  return timed(count, function()
    local last = pool:submit(function() return start:receive() end)
    for _ = 1, count do
      last = pool:when({ last }, increment)
    end
    start:send(0)
    assert(last:get() == count)
  end)
end

-- One task waits for all the others, which wait for one.
function cases.fan_in(count)
  local pool, start, futures = tidepool.new { max_workers = 2 }, tidepool.channel(), {}
  return timed(count, function()
    local first = { pool:submit(function() return start:receive() end) }
    for i = 1, count do
      futures[i] = pool:when(first, increment)
    end
    local last = pool:when(futures, increment)
    start:send(0)
    assert(last:get() == 2 and pool:stats().completed == count + 2)
  end)
end

function cases.keyed(count, keys)
  local pool, views, futures, sum = tidepool.new { max_workers = 2 }, {}, {}, 0
  for i = 1, 1000 do
    views[i] = keys and pool:with { key = "key " .. i } or pool
  end
  return timed(count, function()
    for i = 1, count do
      futures[i] = views[i % 1000 + 1]:submit(increment, i)
    end
    for i = 1, count do
      sum = sum + futures[i]:get()
    end
    assert(sum == count * (count + 3) // 2)
  end)
end

-- Gives the percentage by which the rate is off, or with `burst` how many of the starts after a
-- pause came before their time.
function cases.rate(seconds, burst)
  local pool, items = tidepool.new { max_workers = 2, rate = 1000 }, {}
  for i = 1, 1000 * seconds do
    items[i] = i
  end
  pool:map(now, { 1, 2, 3 })
  tidepool.sleep(0.5)
  local began = now()
  local starts, early = pool:map(now, items), 0
  table.sort(starts)
  for i, time in ipairs(starts) do
    early = early + (time - began < (i - 1) / 1000 and 1 or 0)
  end
  return burst and early or math.abs((#starts - 1) / (starts[#starts] - starts[1]) / 10 - 100)
end

local function processes() return tidepool.new { max_workers = 2, isolation = "process" } end

function cases.process_tiny(count) return timed(count, submit_all, processes(), count, increment) end

function cases.process_round_trip(count, megabytes)
  local pool, value = processes(), megabytes and ("x"):rep(megabytes * 1e6) or 1
  local function same(x) return x end
  local back = pool:submit(same, value):get()
  local time = timed(count, function()
    for _ = 1, count do
      back = pool:submit(same, value):get()
    end
  end)
  assert(back == value)
  return time
end

-- The worker is dead by the time that the clock starts, and the next task has to replace it.
function cases.replace_worker(count)
  local pool, samples = processes(), {}
  for i = 1, count do
    assert(
      not pool:submit(function() require("luv").kill(require("luv").os_getpid(), 9) end):result()
    )
    samples[i] = timed(1, function() assert(pool:submit(increment, 1):get() == 2) end)
  end
  return median(samples)
end

function cases.start_lua(count)
  local samples = {}
  for i = 1, count do
    samples[i] = timed(1, function() assert(tidepool.run({ "lua5.4", "-e", "" }).ok) end)
  end
  return median(samples)
end

function cases.command(count, how)
  return timed(count, function()
    for _ = 1, count do
      assert(how == "run" and tidepool.run({ "true" }).ok or how ~= "run" and os.execute "true")
    end
  end)
end

measure.main(cases, ...)
