-- Takes the numeric options to their ends, in pairs, and compares maps and reduce with a serial loop.
local executors = require "spec.conformance.executors"
local jobs = require "jobs"
local tidepool = require "tidepool"

local MOST, HUGE = math.maxinteger, math.huge

-- Only those ends at which every item is still to succeed, and soon.
local OF_TASKS = {
  batch = { 1, MOST, true },
  window = { 1, MOST },
  timeout = { 1e300, HUGE },
  memory_limit = { MOST, HUGE },
  priority = { -(1 << 53), 1 << 53 },
  retries = { 0, MOST, HUGE },
  retry_delay = { 0, 1e300, HUGE },
  max_retry_delay = { 0, HUGE },
  retry_jitter = { 0, 1 },
}
local OF_POOLS = {
  max_workers = { 1, MOST, HUGE },
  min_workers = { 0, 1 },
  queue_limit = { 0, 1, MOST, HUGE },
  keep_alive = { 0, 5e-324, 1e300, HUGE },
  max_tasks = { 1, MOST, HUGE },
  rate = { 1e300, HUGE },
}

local function pairs_of_ends(has_pool)
  local ends, found = {}, {}
  for _, options in ipairs { OF_TASKS, has_pool and OF_POOLS or nil } do
    for name, values in pairs(options) do
      for place, value in ipairs(values) do
        ends[#ends + 1] = { name = name, value = value, order = name .. place }
      end
    end
  end
  table.sort(ends, function(one, other) return one.order < other.order end)
  for at, one in ipairs(ends) do
    for _, other in ipairs(table.move(ends, at + 1, #ends, 1, {})) do
      if one.name ~= other.name then found[#found + 1] = { one, other } end
    end
  end
  return found
end

local function compare(view, count, source, label)
  local list, sum, streamed = {}, 0, {}
  for i = 1, count do
    list[i], sum = i, sum + i
  end
  local function items()
    if source == 1 then return list end
    if source == 2 then return tidepool.range(1, count) end
    return next, list
  end
  for index, ok, value in view:imap(jobs.echo, items()) do
    streamed[index] = ok and value
  end
  assert.same(
    { list, list, sum },
    { view:map(jobs.echo, items()), streamed, view:reduce(0, jobs.add, jobs.add, items()) },
    label
  )
end

executors.describe("options at their ends", function(it)
  it("give the serial loop's results", function(executor, _, place)
    local isolation = ({ threads = "state", processes = "process", inline = "none" })[place]
    local seed = tonumber(os.getenv "EXTREMES_SEED") or 1
    local share = os.getenv "EXTREMES_SEED" and 1
      or (place == "processes" or place == "queue") and 0.1
      or 1
    local cases = pairs_of_ends(isolation)
    math.randomseed(seed)
    for _, pair in ipairs(cases) do
      pair.is_due, pair.count, pair.source =
        math.random() < share, math.random(0, 9), math.random(3)
    end
    for _, pair in ipairs(cases) do
      local of_pool, of_tasks, label = { isolation = isolation }, {}, "seed " .. seed
      for _, option in ipairs(pair) do
        (OF_POOLS[option.name] and of_pool or of_tasks)[option.name] = option.value
        label = ("%s, %s = %s"):format(label, option.name, option.value)
      end
      if pair.is_due then
        local pool <close> = isolation and tidepool.new(of_pool) or nil
        compare((pool or executor):with(of_tasks), pair.count, pair.source, label)
      end
    end
  end)
end)
