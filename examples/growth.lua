-- Puts one bursty load on each growth policy, and draws workers and queue length as an SVG.
--   tidepool examples/growth.lua > docs/growth.svg
local tidepool = require "tidepool"

local SECONDS, TICK, TASK_TIME, CAP, QUEUE_LIMIT = 4, 0.02, 0.1, 16, 40
local BURSTS = { [25] = 30, [100] = 36 } -- tasks at a tick, beside one every fourth tick
local POLICIES = {
  { "idle_first", "grows at once in a burst, shrinks after it" },
  { "spawn_first", "starts workers that a trickle does not need" },
  { "queue_first", "queues, and grows only when the queue is full" },
}

local runs = {}
for index, policy in ipairs(POLICIES) do
  local options = { growth = policy[1], max_workers = CAP, queue_limit = QUEUE_LIMIT }
  options.min_workers, options.keep_alive = 2, 0.6
  runs[index] = { pool = tidepool.new(options), workers = {}, queued = {} }
end

local began = tidepool.now()
for tick = 1, SECONDS // TICK do
  tidepool.sleep(math.max(0, began + tick * TICK - tidepool.now()))
  for _, run in ipairs(runs) do
    for _ = 1, BURSTS[tick] or (tick % 4 == 0 and 1 or 0) do
      run.pool:submit(tidepool.sleep, TASK_TIME)
    end
    local stats = run.pool:stats()
    run.workers[tick], run.queued[tick] = stats.workers, stats.queued
  end
end

local LEFT, WIDTH, HEIGHT, PANEL, BLUE, ORANGE = 40, 700, 100, 150, "#1f6fb5", "#d9730d"

---@param format string
local function draw(format, ...) print(format:format(...)) end

---@param counts integer[]
---@param bottom number
---@return string
local function steps(counts, bottom)
  local path = { ("M%d %d"):format(LEFT, bottom) }
  for tick, count in ipairs(counts) do
    local x, y = LEFT + WIDTH * tick / #counts, bottom - HEIGHT * count / QUEUE_LIMIT
    path[#path + 1] = ("H%.1fV%.1f"):format(x, y)
  end
  return table.concat(path)
end

local total_height = 3 * PANEL + 55
draw('<svg xmlns="http://www.w3.org/2000/svg" width="760" height="%d" ', total_height)
draw 'font-family="sans-serif" font-size="13" fill="#222">'
draw('<rect width="760" height="%d" fill="white"/>', total_height)
draw('<text x="%d" y="20" fill="%s" font-weight="bold">workers</text>', LEFT, BLUE)
draw('<text x="%d" y="20" fill="%s" font-weight="bold">queued tasks</text>', LEFT + 80, ORANGE)
for index, run in ipairs(runs) do
  run.pool:close()
  local bottom, stats = 15 + index * PANEL, run.pool:stats()
  draw('<text x="%d" y="%d">', LEFT, bottom - HEIGHT - 12)
  draw('<tspan font-weight="bold">%s</tspan> %s</text>', table.unpack(POLICIES[index]))
  draw('<text x="%d" y="%d" text-anchor="end">', LEFT + WIDTH, bottom - HEIGHT - 12)
  draw("longest wait %.1f s, %d threads started</text>", stats.wait.max, stats.spawned)
  for _, level in ipairs { 0, CAP, QUEUE_LIMIT } do
    local y = bottom - HEIGHT * level / QUEUE_LIMIT
    draw('<path d="M%d %.1fh%d" stroke="#ddd"/>', LEFT, y, WIDTH)
    draw('<text x="%d" y="%.1f" text-anchor="end" fill="#666">%d</text>', LEFT - 6, y + 4, level)
  end
  draw('<path d="%sV%d" fill="%s" opacity="0.45"/>', steps(run.queued, bottom), bottom, ORANGE)
  draw('<path d="%s" fill="none" stroke="%s" stroke-width="2"/>', steps(run.workers, bottom), BLUE)
end
for second = 0, SECONDS do
  local x = LEFT + WIDTH * second // SECONDS
  draw(
    '<text x="%d" y="%d" text-anchor="middle" fill="#666">%d s</text>',
    x,
    3 * PANEL + 36,
    second
  )
end
draw "</svg>"
