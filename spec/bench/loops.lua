-- Ordinary loops, each written the way a user would: serially, and with a pool of two workers.
-- `how` is "serial", or the pool's isolation. Each case gives seconds, unless it is asked to weigh.
local measure = require "measure"
local tidepool = require "tidepool"

local cases = {}

local function pool_for(how) return tidepool.new { max_workers = 2, isolation = how } end

local function processor_time(task)
  local file <close> = assert(io.open(task .. "/schedstat"))
  return file:read "n"
end

-- `figure` is "peak" for KiB, or "share" for the script's percentage of this process's processor time.
local function run(figure, job)
  local began, script, all = tidepool.now(), processor_time "/proc/thread-self", os.clock()
  job()
  script = (processor_time "/proc/thread-self" - script) / 1e9
  if figure == "share" then return 100 * script / (os.clock() - all) end
  return figure == "peak" and measure.memory "VmHWM" or tidepool.now() - began
end

-- Inputs are made once, and kept under build.
local function input(name, count, make_line)
  local path = ("build/%s-%d"):format(name, count)
  if not io.open(path) then
    local file <close> = assert(io.open(path .. ".new", "w"))
    for i = 1, count do
      file:write(make_line(i), "\n")
    end
    assert(file:flush() and os.rename(path .. ".new", path))
  end
  return path
end

local function add_totals(totals, more)
  for key, amount in pairs(more) do
    totals[key] = (totals[key] or 0) + amount
  end
end

local function check_totals(totals, count)
  local sum = 0
  for _, amount in pairs(totals) do
    sum = sum + amount
  end
  assert(sum == count // 1000 * 499500)
end

-- The serial loops take lines from io.lines or from tidepool.lines, whichever `figure` names.
local function lines_for(figure) return figure == "io" and io.lines or tidepool.lines end

function cases.json(count, how, figure)
  local json = require "cjson"
  local path = input("access.jsonl", count, function(i)
    local line = '{"user":"user%d","path":"/items/%d","status":200,"bytes":%d,"agent":"curl/8.5"}'
    return line:format(i * 7919 % 1000, i, i % 1000)
  end)
  return run(figure, function()
    local totals = {}
    if how == "serial" then
      for line in lines_for(figure)(path) do
        local record = json.decode(line)
        totals[record.user] = (totals[record.user] or 0) + record.bytes
      end
    else
      totals = pool_for(how):reduce({}, function(sums, line)
        local record = json.decode(line)
        sums[record.user] = (sums[record.user] or 0) + record.bytes
      end, add_totals, tidepool.lines(path))
    end
    check_totals(totals, count)
  end)
end

-- 100 bytes a line.
function cases.csv(count, how, figure, is_csv)
  local path = input(
    "sales.csv",
    count,
    function(i)
      return ("%09d,city%03d,%03d,2026-01-%02d,%s"):format(
        i,
        i * 7919 % 400,
        i % 1000,
        i % 28 + 1,
        ("x"):rep(66)
      )
    end
  )
  return run(figure, function()
    local totals = {}
    if how == "mawk" then
      local program = "{ sums[$2] += $3 } END { for (city in sums) print city, sums[city] }"
      for city, sum in tidepool.run({ "mawk", "-F,", program, path }).stdout:gmatch "(%S+) (%S+)" do
        totals[city] = tonumber(sum)
      end
    elseif how == "serial" then
      for line in lines_for(figure)(path) do
        local city, amount = line:match "^[^,]*,([^,]*),([^,]*)"
        totals[city] = (totals[city] or 0) + tonumber(amount)
      end
    else
      totals = pool_for(how):reduce({}, function(sums, line)
        local city, amount = line:match "^[^,]*,([^,]*),([^,]*)"
        sums[city] = (sums[city] or 0) + tonumber(amount)
      end, add_totals, tidepool.lines(path, { csv = is_csv and true }))
    end
    check_totals(totals, count)
  end)
end

function cases.many_keys(count, how)
  local path = input(
    "visits.log",
    count,
    function(i) return ("user%d %d GET /items/%d"):format(i * 7919 % 200003, i % 1000, i) end
  )
  local function add_visit(sums, line)
    local user, bytes = line:match "^(%S+) (%d+)"
    sums[user] = (sums[user] or 0) + tonumber(bytes)
  end
  return run(nil, function()
    local totals = {}
    if how == "serial" then
      for line in io.lines(path) do
        add_visit(totals, line)
      end
    else
      totals = pool_for(how):reduce({}, add_visit, add_totals, tidepool.lines(path))
    end
    check_totals(totals, count)
  end)
end

-- `call` is "map", whose tasks write, or "imap", where the script does.
function cases.filter(count, how, call, figure)
  local path = input(
    "people.csv",
    count,
    function(i) return ("%d,person%d,person%d@example.org,%d"):format(i, i, i, i % 1000) end
  )
  local out <close> = assert(io.tmpfile())
  local function change(line)
    local id, name, mail, amount = line:match "^([^,]*),([^,]*),([^,]*),([^,]*)"
    return ("%s\t%s\t%s\t%.2f\n"):format(id, name:upper(), mail, amount * 1.2)
  end
  return run(figure, function()
    if how == "mawk" then
      local program = [[{ printf "%s\t%s\t%s\t%.2f\n", $1, toupper($2), $3, $4 * 1.2 }]]
      out:write(tidepool.run({ "mawk", "-F,", program, path }).stdout)
    elseif how == "serial" then
      for line in io.lines(path) do
        out:write(change(line))
      end
    elseif call == "map" then
      pool_for(how)
        :with({ batch = true })
        :map(function(line) out:write(change(line)) end, tidepool.lines(path))
    else
      for _, _, text in pool_for(how):with({ batch = true }):imap(change, tidepool.lines(path)) do
        out:write(text)
      end
    end
    assert(out:seek "end" > 40 * count)
  end)
end

-- Each item looks words up in a table of 100,000, for about `lookups` / 10 µs.
function cases.large_table(count, how, call, lookups)
  local scores, results = {}, {}
  for i = 1, 100000 do
    scores["word" .. i] = i % 7
  end
  local function score(item)
    local sum = 0
    for i = 1, lookups // 3 do
      sum = sum + scores["word" .. (item * 7919 + i * 31) % 100000 + 1]
    end
    return sum
  end
  return run(nil, function()
    local pool = how ~= "serial" and pool_for(how)
    for item = 1, (how == "serial" or call == "submit") and count or 0 do
      results[item] = pool and pool:submit(function() return score(item) end) or score(item)
    end
    results = not pool and results
      or call == "submit" and tidepool.all(results)
      or pool:map(score, tidepool.range(1, count))
    assert(results[count] == score(count))
  end)
end

function cases.codec(count, how, call)
  local json, items = require "cjson", require("work").records(count)
  for i = 1, call == "decode" and count or 0 do
    items[i] = json.encode(items[i])
  end
  local convert = json[call]
  return run(nil, function()
    local results = {}
    for i = 1, how == "serial" and count or 0 do
      results[i] = convert(items[i])
    end
    results = how == "serial" and results
      or pool_for(how):with({ batch = true }):map(convert, items)
    assert(#results == count)
  end)
end

-- As examples/word_count.lua does, over this project's own files.
function cases.word_count(repeats, how)
  local paths = {}
  for path in tidepool.run({ "git", "ls-files" }).stdout:rep(repeats):gmatch "[^\n]+" do
    paths[#paths + 1] = path
  end
  local function count_words(counts, path)
    for line in io.lines(path) do
      for word in line:lower():gmatch "[%a\128-\255]+" do
        counts[word] = (counts[word] or 0) + 1
      end
    end
  end
  return run(nil, function()
    local totals = {}
    for _, path in ipairs(how == "serial" and paths or {}) do
      count_words(totals, path)
    end
    totals = how == "serial" and totals or pool_for(how):reduce({}, count_words, add_totals, paths)
    assert(totals.tidepool > 100)
  end)
end

function cases.small(count, call)
  local pool, numbers = pool_for "state", {}
  for i = 1, call == "reduce" and 100 or 4 do
    numbers[i] = i
  end
  local function add(one, other) return one + other end
  local function twice(number) return 2 * number end
  return run(nil, function()
    for _ = 1, count do
      assert(
        call == "reduce" and pool:reduce(0, add, add, numbers) == 5050
          or pool:map(twice, numbers)[4] == 8
      )
    end
  end) / count
end

local function light(x) return math.sqrt(x) * math.sin(x) end

function cases.range(count, how)
  return run(nil, function()
    local sum = 0
    if how == "serial" then
      for x = 1, count do
        sum = sum + light(x)
      end
    else
      sum = pool_for(how):reduce(
        0,
        function(total, x) return total + light(x) end,
        function(total, more) return total + more end,
        tidepool.range(1, count)
      )
    end
    assert(math.abs(sum) < 2 * math.sqrt(count))
  end)
end

function cases.batch(count, how)
  local items = {}
  for i = 1, count do
    items[i] = i
  end
  return run(nil, function()
    local results = {}
    if how == "serial" then
      for i = 1, count do
        results[i] = light(items[i])
      end
    else
      results = pool_for(how):with({ batch = true }):map(light, items)
    end
    assert(#results == count and results[count] == light(count))
  end)
end

local function blur_row(above, here, below, out, size)
  for x = 2, size - 1 do
    out[x] = (above[x] + below[x] + here[x - 1] + here[x] + here[x + 1]) / 5
  end
  out[1], out[size] = here[1], here[size]
  return out
end

local function first_row(y, size)
  local row = {}
  for x = 1, size do
    row[x] = (x * y) % 256 + 0.0
  end
  return row
end

function cases.blur(size, how, figure)
  local middle
  local time = run(figure, function()
    if how == "serial" then
      local from, to = {}, {}
      for y = 1, size do
        from[y], to[y] = first_row(y, size), first_row(y, size)
      end
      for _ = 1, 10 do
        for y = 2, size - 1 do
          blur_row(from[y - 1], from[y], from[y + 1], to[y], size)
        end
        from, to = to, from
      end
      middle = from[9][9]
      return
    end
    local pool = pool_for(how):with { batch = true }
    local from, to = tidepool.array("f32", size * size), tidepool.array("f32", size * size)
    pool:map(function(y)
      local row = first_row(y, size)
      from:write((y - 1) * size + 1, row)
      to:write((y - 1) * size + 1, row)
    end, tidepool.range(1, size))
    for _ = 1, 10 do
      -- A batch's items share these, so a row is read once as it passes through the three.
      local above, here, below, out, previous = {}, {}, {}, {}, nil
      pool:map(function(y)
        if previous == y - 1 then
          above, here, below = here, below, above
        else
          from:read((y - 2) * size + 1, (y - 1) * size, above)
          from:read((y - 1) * size + 1, y * size, here)
        end
        from:read(y * size + 1, (y + 1) * size, below)
        to:write((y - 1) * size + 1, blur_row(above, here, below, out, size))
        previous = y
        return true
      end, tidepool.range(2, size - 1))
      from, to = to, from
    end
    middle = from[8 * size + 9]
  end)
  assert(math.abs(middle - 81) < 1)
  return time
end

-- Most items take a microsecond, and the last forty take all the time.
function cases.uneven(count, batch)
  local function spin(i)
    local sum = 0
    for step = 1, i > count - 40 and 3000000 or 100 do
      sum = sum + step % 7
    end
    return sum
  end
  local pool = pool_for("state"):with { batch = batch == "batch" }
  return run(nil, function() assert(#pool:map(spin, tidepool.range(1, count)) == count) end)
end

measure.main(cases, ...)
