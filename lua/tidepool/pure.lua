-- The functions of a task's standard library that a module may call as it loads, and still be in an
-- image: one list for each value of `enum purity`, from PURE on.
local pure = {
  (ipairs {}),
  (""):gmatch "",
  (utf8.codes ""),
  (utf8.codes("", true)),
  package.searchers[1],
  package.searchers[2], -- under a watch, it calls package.searchpath
  package.preload.tidepool,
  os.difftime,
  io.type,
}

---@param library table
---@param excepted string names, between spaces
local function add(library, excepted)
  for name, value in pairs(library) do
    if not excepted:find(" " .. name .. " ", 1, true) then pure[#pure + 1] = value end
  end
end

-- `warn` is pure until a warning is really written, which the state's warning function notes.
add(_G, " collectgarbage dofile loadfile print setmetatable ")
add(math, " random ") -- a module's seed does not outlast its load
add(debug, " debug sethook gethook setmetatable ")
for _, library in ipairs { string, table, utf8, coroutine } do
  add(library, "")
end
for _, value in ipairs { "", package.loaded } do
  add(debug.getmetatable(value), "")
end

local file = io.stdin
return {
  pure,
  { os.getenv },
  { io.open },
  { io.lines, dofile, loadfile },
  { file.read, file.lines, file.seek, file.close, io.close, getmetatable(file).__close },
  { file:lines() },
  { package.searchpath },
  { package.searchers[3] },
  { package.searchers[4] },
  { setmetatable, debug.setmetatable },
  { math.random },
}
