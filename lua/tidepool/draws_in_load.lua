-- Whether a module draws a random number as it loads. It runs in a state of its own, where whatever
-- would show outside ends the trial.
---@type string, string, string
local name, path, cpath = ...
package.path, package.cpath = path, cpath

local has_drawn, is_seeded = false, false
local random, open = math.random, io.open

local function give_up() error "no more" end

---@return boolean
local function is_called_by_it()
  for level = 3, math.huge do
    local frame = debug.getinfo(level, "f")
    if not frame then break end
    if frame.func == require then return select(2, debug.getlocal(level, 1)) == name end
  end
  return false
end

rawset(math, "random", function(...)
  has_drawn = has_drawn or not is_seeded and is_called_by_it()
  return random(...)
end)

-- A seed that stands in the module's text gives the same numbers every time.
rawset(math, "randomseed", function(seed)
  local file <close> = open(debug.getinfo(2, "S").source:sub(2))
  local is_literal = file and file:read("a"):find(("%%f[%%w]%s%%f[%%W]"):format(seed))
  is_seeded = is_seeded or is_literal ~= nil and is_called_by_it()
end)

rawset(io, "open", function(file, mode)
  if mode and mode:find "[wa+]" then give_up() end
  return open(file, mode)
end)
for library, names in pairs { [io] = "output popen read", [os] = "execute exit remove rename" } do
  for field in names:gmatch "%S+" do
    library[field] = give_up
  end
end
for library, field in pairs {
  [_G] = "print",
  [io] = "write",
  [getmetatable(io.stdout).__index] = "write",
} do
  library[field] = function() end
end
package.searchers[3], package.searchers[4] = nil, nil

pcall(require, name)
return has_drawn
