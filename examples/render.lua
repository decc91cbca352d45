-- Draws the Mandelbrot set into an array, a row at a time, and writes it as a BMP file.
--   tidepool examples/render.lua mandelbrot.bmp [width]
local tidepool = require "tidepool"

local path = assert(arg[1], "usage: render.lua FILE.bmp [WIDTH]")
local width = (math.tointeger(tonumber(arg[2] or 1200)) or error "the width must be a whole number")
  // 4
  * 4
local height, STEPS = width * 3 // 4, 200
local pixels = tidepool.array("u8", 3 * width * height)

---@return number from 0 to 1: how slowly the point escapes, or 0 if it never does
local function shade(real, imaginary)
  local x, y = 0.0, 0.0
  for step = 1, STEPS do
    x, y = x * x - y * y + real, 2 * x * y + imaginary
    if x * x + y * y > 4 then return math.sqrt(step / STEPS) end
  end
  return 0
end

local function draw_row(row)
  local colours = {}
  for column = 0, width - 1 do
    local light = shade(3.2 * column / width - 2.2, 2.4 * row / height - 1.2)
    local at = 3 * column -- blue, green, red
    colours[at + 1], colours[at + 2], colours[at + 3] =
      255 * light ^ 0.5 // 1, 255 * light // 1, 255 * light ^ 2 // 1
  end
  pixels:write(3 * width * row + 1, colours)
end

local pool <close> = tidepool.new()
pool:with({ batch = true, progress = true }):map(draw_row, tidepool.range(0, height - 1))

local file <close> = assert(io.open(path, "wb"))
local header = ("<c2I4xxxxI4I4i4i4I2I2c24"):pack(
  "BM",
  54 + #pixels,
  54,
  40,
  width,
  height,
  1,
  24,
  ""
)
assert(file:write(header, pixels:bytes()))
assert(file:flush())
print(("wrote %s, %d by %d"):format(path, width, height))
