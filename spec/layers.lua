-- `make layers`: checks the objects' symbols. A folder may use only those before it, and at most two
-- files may be in a circle of calls.
local ORDER =
  "base sync exec monitor value names parcel shared wire guard stdlib vm backend bind api worker cli"
local LARGEST_CIRCLE = 2

-- The exceptions. A thread's main function is named by the file that starts it, the parts that are
-- written in Lua call back into C, and making a description's objects is one recursive walk.
local MAY_CLOSE_A_CIRCLE = { worker_main = true, timer_main = true, call_built_in = true }
local ONE_WALK = "parcel/counterparts, parcel/overlay, parcel/overlay_update"

local level, problems = {}, {}
for place, folder in ORDER:gmatch "()(%S+)" do
  level[folder] = place
end

local files, definer, needs = {}, {}, {}
for _, object in ipairs(arg) do
  local file = object:match "([^/]+/[^/]+)%.o$"
  files[#files + 1], needs[file] = file, {}
  local symbols = assert(io.popen(("nm -gP '%s'"):format(object)))
  for name, kind in symbols:read("a"):gmatch "(%S+) (%a)[^\n]*" do
    if kind == "U" then
      table.insert(needs[file], not MAY_CLOSE_A_CIRCLE[name] and name or nil)
    else
      definer[name] = file
    end
  end
  assert(symbols:close())
end

local function level_of(file)
  return level[file:match "^[^/]+"] or error(file .. " is in a folder that ORDER lacks")
end

local function add_reached(file, reached)
  for _, name in ipairs(needs[file]) do
    local other = definer[name]
    if other and not reached[other] then
      reached[other] = true
      add_reached(other, reached)
    end
  end
  return reached
end

local reaches = {}
for _, file in ipairs(files) do
  reaches[file] = add_reached(file, {})
  for _, name in ipairs(needs[file]) do
    if level_of(definer[name] or file) > level_of(file) then
      problems[#problems + 1] = ("%s uses %s of %s, a later folder"):format(
        file,
        name,
        definer[name]
      )
    end
  end
end

for _, file in ipairs(files) do
  local circle = {}
  for _, other in ipairs(files) do
    if reaches[file][other] and reaches[other][file] then circle[#circle + 1] = other end
  end
  if #circle > LARGEST_CIRCLE and circle[1] == file and table.concat(circle, ", ") ~= ONE_WALK then
    problems[#problems + 1] = "a circle of calls: " .. table.concat(circle, ", ")
  end
end

assert(#files > 0, "no objects given")
for _, problem in ipairs(problems) do
  io.stderr:write(problem, "\n")
end
os.exit(#problems == 0)
