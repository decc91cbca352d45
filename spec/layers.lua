-- `make layers`: checks the objects' symbols, and prints each folder's lines of code. A folder may use
-- only those before it. But for the exceptions below, at most two files may be in a circle of calls.
local ORDER = "os pool transfer shared state job process bind api cli"
local LARGEST_CIRCLE = 2

-- The exceptions. A thread's main function is named by the file that starts it, the parts that are
-- written in Lua call back into C, and making a description's objects is one recursive walk.
local MAY_CLOSE_A_CIRCLE = { worker_main = true, timer_main = true, call_built_in = true }
local ONE_WALK = "transfer/counterparts, transfer/overlay, transfer/overlay_update"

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

-- A worker process runs in the command, above the library.
local function level_of(file)
  if file:find "^process/child_" then return level.cli end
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

local function count_code(path)
  local file <close> = assert(io.open(path))
  local text = file:read "a"
  if path:find "%.lua$" then
    text = ("\n" .. text):gsub("\n%s*%-%-[^\n]*", "\n")
  else
    text = text:gsub("/%*.-%*/", function(comment) return (comment:gsub("[^\n]", "")) end)
  end
  return select(2, text:gsub("%S[^\n]*", ""))
end

local counts, folders, total = {}, {}, 0
for path in assert(io.popen "find src lua -type f | sort"):lines() do
  local folder, count = path:match "^%a+/%a+%f[/]" or path:match "^%a+", count_code(path)
  folders[#folders + 1] = not counts[folder] and folder or nil
  counts[folder], total = (counts[folder] or 0) + count, total + count
end
for _, folder in ipairs(folders) do
  print(("%-14s%6d"):format(folder, counts[folder]))
end
print(("%-14s%6d lines that are neither blank nor comment"):format("in all", total))

assert(#files > 0, "no objects given")
for _, problem in ipairs(problems) do
  io.stderr:write(problem, "\n")
end
os.exit(#problems == 0)
