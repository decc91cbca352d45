-- What tidepool is compared with, in stock Lua. Each case gives seconds for one unit of work.
local measure = require "measure"
local uv = require "luv"
local work = require "work"

local function now() return uv.hrtime() / 1e9 end

local cases = {}

function cases.luv_tiny(count)
  local sum = 0
  local context = uv.new_work(function(x) return x + 1 end, function(y) sum = sum + y end)
  local began = now()
  for i = 1, count do
    context:queue(i)
  end
  uv.run()
  local time = now() - began
  assert(sum == count * (count + 3) // 2)
  return time / count
end

function cases.luv_round_trip(count)
  local context, reached
  context = uv.new_work(function(x) return x + 1 end, function(y)
    reached = y
    if y < count then context:queue(y) end
  end)
  local began = now()
  context:queue(0)
  uv.run()
  assert(reached == count)
  return (now() - began) / count
end

function cases.cjson_records(count)
  local json, records = require "cjson", work.records(count)
  local began = now()
  local back = json.decode(json.encode(json.decode(json.encode(records))))
  local time = now() - began
  work.check_records(back, count)
  return time
end

function cases.serial(kind, processes)
  local task, answer = load(work.heavy[kind][1]), work.heavy[kind][2]
  local began = now()
  for _ = 1, work.HEAVY_TASKS // (processes or 1) do
    assert(task() == answer)
  end
  return now() - began
end

-- These two do every `step`th part of the work, from `first`.
function cases.matrix(size, first, step)
  local multiply, rows = work.multiplier(work.matrix(size), work.matrix(size)), {}
  local began = now()
  for index = first, size, step do
    rows[index] = multiply(index)
  end
  assert(#rows[first] == size)
  return now() - began
end

function cases.luacheck(first, step)
  local files, check, warnings = work.lua_files(), work.checker(), 0
  local began = now()
  for index = first, #files, step do
    warnings = warnings + check(files[index])
  end
  assert(warnings > 0)
  return now() - began
end

measure.main(cases, ...)
