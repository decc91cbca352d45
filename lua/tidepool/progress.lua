-- A map's progress bar, on a terminal's stderr.
---@type tidepool.Core
local core = ...

local WIDTH, REDRAW_AFTER, LONGEST_NAME = 24, 0.1, 20

---@param seconds number
---@return string
local function clock(seconds)
  local whole = math.ceil(seconds)
  if whole < 3600 then return ("%d:%02d"):format(whole // 60, whole % 60) end
  return ("%d:%02d:%02d"):format(whole // 3600, whole // 60 % 60, whole % 60)
end

---@param done integer
---@param total? integer
---@param elapsed number
---@return string
local function describe(done, total, elapsed)
  local rate = done > 0 and done / elapsed or 0
  local speed = (rate < 100 and "%.1f/s" or "%.0f/s"):format(rate)
  if not total then return ("%d  %s  %s"):format(done, speed, clock(elapsed)) end
  local filled = total > 0 and WIDTH * done // total or WIDTH
  local time = done == total and "in " .. clock(elapsed)
    or done > 0 and clock((total - done) / rate) .. " left"
    or ""
  local bar = ("#"):rep(filled) .. ("-"):rep(WIDTH - filled)
  return ("[%s] %d/%d  %s  %s"):format(bar, done, total, speed, time)
end

---@param name? string
---@return string
local function label_for(name)
  if not name then return "" end
  local cut = utf8.len(name) and utf8.offset(name, LONGEST_NAME + 1) or LONGEST_NAME + 1
  local shown = utf8.len(name) and utf8.len(name) <= LONGEST_NAME and name or name:sub(1, cut - 1)
  return shown:gsub("%c", " ") .. " "
end

---@param name? string
---@param total? integer
---@return fun(done: integer) report
---@return function finish
return function(name, total)
  local label, began, drawn_at, count = label_for(name), core.now(), 0, 0

  local function draw()
    drawn_at = core.now()
    core.set_bar(label .. describe(count, total, drawn_at - began))
  end

  local function report(done)
    count = done
    if core.now() - drawn_at >= REDRAW_AFTER then draw() end
  end

  local function finish()
    draw()
    core.set_bar()
  end

  draw()
  return report, finish
end
