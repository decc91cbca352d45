-- `make bench`: every figure of docs/performance.md. An argument picks the rows that contain it.
local measure = require "measure"

-- With a fourth, the checkout of another commit, each row compares tidepool with that commit.
local filter, build, stock_lua, other_commit = ...

local function ours(case) return build .. "/bin/tidepool spec/bench/speed.lua " .. case end
local function memory(case) return build .. "/bin/tidepool spec/bench/memory.lua " .. case end
local function loop(case) return build .. "/bin/tidepool spec/bench/loops.lua " .. case end
local function peer(case) return stock_lua .. " spec/bench/peers.lua " .. case end
local function native(case) return build .. "/spec/bench/native " .. case end

local function queue(case) return ("%s/bin/tidepool spec/bench/queue.lua %s"):format(build, case) end

local function pinned(command) return "taskset -c 0 " .. command end

local function twice(command, other)
  return ("(%s & %s; wait) | sort -g | tail -1"):format(command, other or command)
end

local function crowded(command)
  local hog = 'yes >/dev/null & hogs="$hogs $!"; '
  return hog:rep(2) .. "trap 'kill $hogs' EXIT; " .. command
end

local function time(seconds)
  if seconds >= 0.9995 then return ("%.3g s"):format(seconds) end
  if seconds >= 1e-3 then return ("%.3g ms"):format(seconds * 1e3) end
  return seconds >= 1e-6 and ("%.3g µs"):format(seconds * 1e6) or ("%.0f ns"):format(seconds * 1e9)
end

local function verdict(relation, target, met)
  return target and ("%s %g%s"):format(relation, target, met and "" or ", **missed**") or "none"
end

local title, has_rows

local function group(name)
  title, has_rows = name, false
end

local function row(name, ...)
  if not has_rows then
    has_rows = true
    print(("\n## %s\n"):format(title))
    print "| work; beside what | tidepool | beside | ratio | target |\n| --- | --- | --- | --- | --- |"
  end
  print("| " .. table.concat({ name, ... }, " | ") .. " |")
  io.stdout:flush()
end

-- True if the row needs nothing more.
local function is_done(name, command)
  if not (title .. ": " .. name):find(filter, 1, true) then return true end
  if not other_commit then return false end
  local there, script, case =
    "cd " .. other_commit .. "; ", command:match "(spec/bench/%a+%.lua) (%S+)"
  if not script or os.execute(("%sgrep -q 'cases.%s(' %s"):format(there, case, script)) then
    local figures = measure.beside(command, there .. command)
    local ratio = ("%.3g× the cost"):format(figures.ratio)
    row(
      name,
      ("%.3g"):format(figures.ours),
      ("%.3g"):format(figures.other),
      ratio,
      verdict("≤", 1.1, figures.ratio <= 1.1)
    )
  end
  return true
end

-- How many times as fast as the best of the others.
local function faster(name, target, command, ...)
  local lacks_peer = (...):find "bullmq" and not os.execute "test -d build/bullmq/node_modules"
  if lacks_peer or is_done(name, command) then return end
  local closest
  for _, other in ipairs { ... } do
    local times = measure.beside(command, other)
    if not closest or times.ratio > closest.ratio then closest = times end
  end
  local ratio = 1 / closest.ratio
  row(
    name,
    time(closest.ours),
    time(closest.other),
    ("%.3g× the speed"):format(ratio),
    verdict("≥", target, ratio >= (target or 0))
  )
end

-- How many times as long as the other; `scale` divides our figure first.
local function costs(name, target, command, other, options)
  if is_done(name, command) then return end
  options = options or {}
  local figures = measure.beside(command, other, options.rounds)
  local show, ratio = options.show or time, figures.ratio / (options.scale or 1)
  row(
    name,
    show(figures.ours),
    show(figures.other),
    ("%.3g× the cost"):format(ratio),
    verdict("≤", target, ratio <= (target or ratio))
  )
end

local function keeps(name, target, unit, command)
  if is_done(name, command) then return end
  local figure = measure.alone(command)
  row(
    name,
    ("%.3g %s"):format(figure, unit),
    "",
    "",
    verdict("≤", target, figure <= (target or figure))
  )
end

-- The lock is never free once there are as many cores as this ratio.
local function saturates(name, count)
  local command = ("%s/spec/bench/timed_lock spec/bench/speed.lua queued %d"):format(build, count)
  local function column(index) return ("%s | awk 'NR == 2 { print $%d }'"):format(command, index) end
  if is_done(name, column(1)) then return end
  local times = measure.beside(column(1), column(2))
  local share = ("1 in %.0f"):format(1 / times.ratio)
  row(name, time(times.ours / count), time(times.other / count), share, "none")
end

local function growth(prefix, command)
  local function grows(name, large, small, options)
    costs(prefix .. name, 1.5, command(large), command(small), options)
  end
  grows("1,000,000 queued; 100,000", "queued 1000000", "queued 100000")
  grows("1,000,000 timers; 100,000", "timers 1000000", "timers 100000")
  grows("64 workers; 2", "tiny 200000 64", "tiny 200000 2")
  grows("8 submitters; 1", "submitters 200000 8", "submitters 200000 1")
  grows("100,000 records; 10,000, per byte", "records 100000 2", "records 10000 20", { scale = 10 })
end

local function megabytes(kibibytes) return ("%.1f MB"):format(kibibytes / 1000) end

local tiny, luv_tiny = ours "tiny 200000 2", peer "luv_tiny 200000"
local round_trip, luv_round_trip = ours "round_trip 20000", peer "luv_round_trip 20000"
local new_states, c_tasks = native "new_states 400", native "tidepool_tasks 1000000"
local channel, glib_queue = ours "channel_round_trip 30000", native "glib_round_trip 30000"
local python, echo = "python3 spec/bench/process_pool.py ", build .. "/spec/bench/echo "
local process_round_trip = ours "process_round_trip 10000"
local bulk, wait = queue "bullmq bulk 10000", queue "bullmq wait 2000"

group "Headlines"
costs("fresh states; `reuse_state`", 1.3, tiny, ours "tiny 200000 2 reuse")
costs(
  "cjson, `re`, `pl.stringx` and `lfs` as upvalues; `reuse_state`",
  1.5,
  ours "four_modules 50000 pattern",
  ours "four_modules 50000 pattern reuse"
)
costs(
  "luacheck over real files; two `lua5.4` processes",
  1.15,
  ours "luacheck",
  twice(peer "luacheck 1 2", peer "luacheck 2 2")
)
faster("threads: tiny tasks, a future each; luv", 2.5, tiny, luv_tiny)
faster(
  "worker processes: tiny tasks; Python's `ProcessPoolExecutor`",
  10,
  ours "process_tiny 50000",
  python .. "tiny 5000"
)
faster("a queue: empty jobs by `map`; BullMQ's `addBulk`", 3, queue "map 50000 process", bulk)

group "Loops"
for _, isolation in ipairs { "state", "process" } do
  local place = isolation == "state" and "threads" or "processes"
  for _, job in ipairs {
    { "json 1000000", "a million JSON lines summed by user" },
    { "csv 5000000", "a group-by over 500 MB of CSV" },
  } do
    local name, command = ("%s, on %s"):format(job[2], place), loop(job[1] .. " " .. isolation)
    faster(
      name .. "; the best serial loop",
      1.6,
      command,
      loop(job[1] .. " serial"),
      loop(job[1] .. " serial io")
    )
    if isolation == "state" then
      keeps(name .. ": the script's share of the processor time", 5, "%", command .. " share")
    end
  end
end
for isolation, place in pairs { state = ", on threads; ", process = ", on processes; " } do
  for _, job in ipairs {
    { "a filter whose batched `map` writes to a file", 1.7, "filter 2000000 %s map" },
    { "a filter by a batched `imap`", 1.1, "filter 2000000 %s imap" },
    {
      "a closure for each item of 1 ms, with 100,000 keys",
      1.5,
      "large_table 2000 %s submit 10000",
    },
    { "a `map` of items of 0.1 ms, with those keys", 1.3, "large_table 20000 %s map 1000" },
    { "a batched `map` that encodes records", 1.1, "codec 300000 %s encode" },
    { "one that decodes them", 1, "codec 300000 %s decode" },
    { "a group-by with 200,000 keys", 1.5, "many_keys 2000000 %s" },
    { "a word count over many small files", 1.5, "word_count 1 %s" },
  } do
    faster(
      job[1] .. place .. "serial",
      job[2],
      loop(job[3]:format(isolation)),
      loop(job[3]:format "serial")
    )
  end
  local case = "filter %d " .. isolation .. " map "
  costs(
    "the filter's peak memory" .. place .. "a tenth of the file",
    1.1,
    loop(case:format(5000000) .. "peak"),
    loop(case:format(500000) .. "peak"),
    { show = megabytes, rounds = 1 }
  )
  costs(
    "the group-by with `csv = true`" .. place .. "without",
    1.15,
    loop("csv 5000000 " .. isolation .. " time csv"),
    loop("csv 5000000 " .. isolation)
  )
end
keeps(
  "the filter: the script's share of the processor time",
  10,
  "%",
  loop "filter 2000000 state map share"
)
faster("the filter; mawk", nil, loop "filter 2000000 state map", loop "filter 2000000 mawk")
keeps(
  "a `reduce` of 100 numbers",
  nil,
  "µs",
  loop "small 5000 reduce" .. " | awk '{ print $1 * 1e6 }'"
)
keeps("a `map` of four", nil, "µs", loop "small 20000 map" .. " | awk '{ print $1 * 1e6 }'")
faster("the group-by; mawk", nil, loop "csv 5000000 state", loop "csv 5000000 mawk")
costs(
  "the group-by's peak memory; a tenth of the file",
  1.1,
  loop "csv 5000000 state peak",
  loop "csv 500000 state peak",
  { show = megabytes, rounds = 1 }
)
faster(
  "a light function summed over a `range` of 20 million; serial",
  1.6,
  loop "range 20000000 state",
  loop "range 20000000 serial"
)
faster(
  "the light function by `map` with `batch`; serial",
  0.8,
  loop "batch 2000000 state",
  loop "batch 2000000 serial"
)
faster(
  "the same on processes; serial",
  nil,
  loop "batch 2000000 process",
  loop "batch 2000000 serial"
)
faster(
  "ten blurs of 1500x1500, on arrays; serial, on tables",
  1.15,
  loop "blur 1500 state",
  loop "blur 1500 serial"
)
costs(
  "the blur's peak memory; serial",
  0.25,
  loop "blur 1500 state peak",
  loop "blur 1500 serial peak",
  { show = megabytes, rounds = 1 }
)
costs(
  "uneven items with `batch`, the costly ones last; no batch",
  1.15,
  loop "uneven 5000 batch",
  loop "uneven 5000"
)

group "Small tasks"
faster("tiny tasks by `map`; luv", 3, ours "map 200000", luv_tiny)
costs("a new closure for each submit; one function", 1.25, ours "closures 200000", tiny)
faster("submit and wait; luv", 10, round_trip, luv_round_trip)
faster(
  "empty C tasks; libuv or GThreadPool",
  1.25,
  c_tasks,
  native "libuv_tasks 1000000",
  native "glib_tasks 1000000"
)
faster("empty C tasks; oneTBB", nil, c_tasks, build .. "/spec/bench/tbb 1000000")
costs(
  "1,000 sleepers, cold; `pthread_create`",
  1.25,
  ours "sleepers 1000",
  native "bare_sleepers 1000"
)
costs("with a timeout; without", 1.05, ours "heavy arithmetic 100", ours "heavy arithmetic")
costs("cancelling a loop; a bare signal", 3, ours "cancel 3000", native "signal_round_trip 3000")
for _, case in ipairs { "closures", "subtasks" } do
  local command =
    "%s/spec/bench/counted_locks spec/bench/speed.lua %s 200000 | awk 'NR == 2 { print $1 / 200 }'"
  keeps("process-wide locks for 1,000 " .. case, 1, "locks", command:format(build, case))
end
saturates("under the lock, a tiny task; all its processor time", 1000000)

group "Modules and data"
faster("three modules by `init`; new states", 200, ours "modules_by_init 50000", new_states)
faster("three modules as upvalues; new states", 3, ours "modules_by_upvalue 2000", new_states)
costs(
  "the same, and `re` compiles a text; `reuse_state`, which remembers it",
  2,
  ours "four_modules 20000 text",
  ours "four_modules 20000 text reuse"
)
costs(
  'a task that calls `require "dkjson"`; `reuse_state`',
  4,
  ours "required_in_task 50000 fresh",
  ours "required_in_task 50000 reuse"
)
costs(
  "the same when the script has loaded it; `reuse_state`",
  1.5,
  ours "required_in_task 200000 fresh loaded",
  ours "required_in_task 200000 reuse loaded"
)
costs(
  "the headline's four modules after the script has configured them; unconfigured",
  1.1,
  ours "four_modules 50000 pattern configured",
  ours "four_modules 50000 pattern"
)
costs(
  "a field of `socket.http` changes before each submit; no change",
  2,
  ours "changed_field 100000 changes",
  ours "changed_field 100000"
)
costs(
  "global helper functions; local ones",
  1.2,
  ours "helpers 200000 global",
  ours "helpers 200000 local"
)
costs(
  "100,000 submits whose futures go in a global list; 10,000",
  1.3,
  ours "global_futures 100000",
  ours "global_futures 10000"
)
costs(
  "`stringx.split`, which requires `pl.List`; `reuse_state`",
  nil,
  ours "split 20000",
  ours "split 20000 reuse"
)
costs(
  "the same with the `require` that `--stats` shows; `reuse_state`",
  nil,
  ours "split 20000 cured",
  ours "split 20000 reuse"
)
costs(
  "a module that reads the clock as it loads; one that does not",
  1.1,
  ours "module_with_clock 200000 reads",
  ours "module_with_clock 200000"
)
for name, how in pairs { ["a task's module"] = "", ["a module that a task requires"] = " late" } do
  costs(
    name .. ", from memory; from a file",
    1.2,
    ours("module_from 100000 memory" .. how),
    ours("module_from 100000 file" .. how)
  )
end
faster(
  "a 300x300 matrix product by `map`; serial `lua5.4`",
  1.5,
  ours "matrix 300",
  peer "matrix 300 1 1"
)
costs(
  "the matrix product; two `lua5.4` processes",
  1.15,
  ours "matrix 300",
  twice(peer "matrix 300 1 2", peer "matrix 300 2 2")
)
costs(
  "20,000 objects of a script's class returned; plain tables",
  2,
  ours "returned 20000 objects",
  ours "returned 20000 tables"
)
costs(
  "the memory of those objects; plain tables",
  2,
  ours "returned 20000 objects weigh",
  ours "returned 20000 tables weigh",
  { show = function(bytes) return ("%.0f bytes"):format(bytes) end }
)
faster(
  "100,000 records there and back; cjson",
  3,
  ours "records 100000 1",
  peer "cjson_records 100000"
)
faster("arithmetic; serial `lua5.4`", 2, ours "heavy arithmetic", peer "serial arithmetic")
faster(
  "arithmetic; two `lua5.4` processes",
  nil,
  ours "heavy arithmetic",
  twice(peer "serial arithmetic 2")
)
faster("table-heavy work; serial `lua5.4`", 2, ours "heavy tables", peer "serial tables")
costs("shared lookup by word; plain", 4, ours "lookup words shared", ours "lookup words plain")
costs("shared lookup by index; plain", 4, ours "lookup list shared", ours "lookup list plain")
faster("`store:add` from two workers; a channel round trip", 2, ours "store_add 2000000", channel)
faster("channel round trip; GAsyncQueue", 2, channel, glib_queue)
faster(
  "channel stream; GAsyncQueue",
  nil,
  ours "channel_stream 1000000",
  native "glib_stream 1000000"
)

group "Workflows"
costs("a chain of 1,000,000 `when`; 100,000", 1.5, ours "chain 1000000", ours "chain 100000")
costs("a fan-in of 1,000,000 `when`; 100,000", 1.5, ours "fan_in 1000000", ours "fan_in 100000")
costs("tiny tasks with 1,000 keys; none", 1.5, ours "keyed 200000 keys", ours "keyed 200000")
faster('`run { "true" }`; `os.execute "true"`', 1, ours "command 1000 run", ours "command 1000")
keeps("left after 1,000,000 keys", 10, "MB", memory "after_keys 1000000")
keeps("the error of `rate = 1000` over five seconds", 2, "%", ours "rate 5")
keeps("starts that come early after a pause", 0, "starts", ours "rate 0.2 burst")

group "Actors and inspection"
costs("an actor's call and reply; submit and wait", 1.25, ours "actor_round_trip 20000", round_trip)
keeps("an idle actor", 48, "KB", ours "new_actors 5000 weigh")
costs(
  "making an actor; `luaL_newstate` and `luaL_openlibs`",
  2,
  ours "new_actors 5000",
  native "bare_states 5000"
)
costs(
  "calls spread over 100,000 actors; 10,000",
  2,
  ours "many_actors 100000",
  ours "many_actors 10000",
  { rounds = 1 }
)
costs("10,000 coroutines in `await`; 1,000", 1.5, ours "awaiting 10000", ours "awaiting 1000")
costs(
  "arithmetic under `--profile`; without",
  1.05,
  build .. "/bin/tidepool --profile /dev/null spec/bench/speed.lua heavy arithmetic 2>/dev/null",
  ours "heavy arithmetic"
)

group "Worker processes"
faster("submit and wait; Python's", 4, process_round_trip, python .. "wait 2000")
costs("submit and wait; a bare socket pair", 2, process_round_trip, echo .. "10000 1")
costs(
  "10 MB there and back; a bare socket pair",
  3,
  ours "process_round_trip 40 10",
  echo .. "40 10000000"
)
costs("arithmetic; threads", 1.05, ours "heavy arithmetic 1e999 process", ours "heavy arithmetic")
costs(
  'replacing a crashed worker; `lua5.4 -e ""`',
  3,
  ours "replace_worker 200",
  ours "start_lua 200"
)
keeps("an idle worker's own memory", 1, "MB", memory "idle_process")

group "Queues"
faster("empty jobs by `map` with `batch`; BullMQ", 30, queue "map 500000 process batch", bulk)
faster("10 ms jobs on 16 `serve` processes; on 1", 14, queue "sleeping 16", queue "sleeping 1")
costs(
  "a backlog of 1,000,000; 100,000",
  1.5,
  queue "backlog 1000000",
  queue "backlog 100000",
  { rounds = 1 }
)
costs(
  "a client's peak memory in an `imap` of 1,000,000; 100,000",
  1.2,
  queue "imap_peak 1000000",
  queue "imap_peak 100000",
  { show = megabytes, rounds = 1 }
)
for _, order in ipairs { "priorities", "keys" } do
  local name = ("the server's time for jobs with %s; plain ones"):format(order)
  costs(
    name,
    1.5,
    queue("backlog 10000 " .. order .. " server"),
    queue "backlog 10000 plain server"
  )
end
for order, words in pairs { one_key = "behind one key", priorities = "at mixed priorities" } do
  local large, small = queue("backlog 1000000 " .. order), queue("backlog 100000 " .. order)
  costs(("a backlog of 1,000,000 %s; 100,000"):format(words), 1.5, large, small, { rounds = 1 })
end
keeps(
  "the longest call in a fan-out, a fan-in and a purge of 100,000",
  50,
  "ms",
  queue "longest_call 100000"
)
keeps("the error of `rate = 100` over four workers", 5, "%", queue "rate_error 100")
keeps("from a Sentinel's promotion to the next result", 2, "s", queue "failover fail_over")
keeps("the same in a planned failover", 2, "s", queue "failover hand_over")
keeps("the same when a name has moved", 2, "s", queue "moved_name")
keeps("how late `after(0.1)` is under a rate", 50, "ms", queue "late rate")
keeps("the same behind a backlog of lower priority", 50, "ms", queue "late backlog")
costs(
  "empty jobs by `map` with a replica; none",
  1.3,
  "REPLICA=1 " .. queue "map 50000 process",
  queue "map 50000 process"
)
costs(
  "single submits with a replica; none",
  2,
  "REPLICA=1 " .. queue "submit 10000",
  queue "submit 10000"
)
keeps("an idle worker", 2, "commands a second", queue "idle 13")
keeps("the server's processor time for a job", nil, "µs", queue "server_time 50000")
faster("empty jobs by `map` with `--isolation state`; BullMQ", 3, queue "map 50000 state", bulk)
faster("submit and wait; BullMQ", 4, queue "round_trip 4000 process", wait)
faster("submit and wait with `--isolation state`; BullMQ", 4, queue "round_trip 4000 state", wait)

group "Growth"
costs(
  "a map of objects, 1,001 unused modules; none",
  1.5,
  ours "objects 50000 loaded",
  ours "objects 50000"
)
costs(
  "`{ i }` by a channel, the same modules; none",
  1.5,
  ours "table_messages 500000 loaded",
  ours "table_messages 500000"
)
costs("closing a pool beside 20,000; alone", 1.5, ours "close 20000", ours "close 0")
costs("`imap` of 10 million; 1 million", 1.2, ours "imap 10000000", ours "imap 1000000")
costs(
  "the peak memory of that `imap`; 1 million",
  1.05,
  ours "imap_peak 10000000",
  ours "imap_peak 1000000",
  { show = megabytes }
)
costs("`all` of 1,000,000; 100,000", 1.5, ours "combinator 1000000", ours "combinator 100000")
growth("", ours)

group "Few cores"
faster("one core: tiny tasks; luv", nil, pinned(tiny), pinned(luv_tiny))
faster("one core: submit and wait; luv", nil, pinned(round_trip), pinned(luv_round_trip))
faster("one core: channel round trip; GAsyncQueue", nil, pinned(channel), pinned(glib_queue))
growth("one core: ", function(case) return pinned(ours(case)) end)
faster(
  "two other busy programs: submit and wait; luv",
  nil,
  crowded(round_trip),
  crowded(luv_round_trip)
)

group "Memory and rest"
keeps("a queued tiny task", 256, "bytes", memory "queued_task 500000")
keeps("an idle worker", 160, "KiB", memory "idle_worker 200")
keeps("left after a 500 MB task", 10, "MB", memory "after_large_task")
keeps("left after 1,000 workers", 10, "MB", memory "after_burst 1000")
keeps("1,000 readers of a 20 MB shared table", 10, "MB", memory "shared_readers")
keeps("the worst of nine loops that drop 300 MB or more", 20, "MB", memory "level")
keeps("processor time of an idle pool in a second", 1, "ms", memory "idle_cpu")
