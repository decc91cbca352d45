-- The functions of a task's standard library that touch nothing outside their state.
local pure = {
  (ipairs {}),
  (""):gmatch "",
  (utf8.codes ""),
  (utf8.codes("", true)),
  package.searchpath,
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

add(_G, " collectgarbage dofile loadfile print warn ")
add(math, " random randomseed ")
add(debug, " debug sethook gethook ")
for _, library in ipairs { string, table, utf8, coroutine, package.searchers } do
  add(library, "")
end
for _, value in ipairs { "", _G, package.loaded } do
  add(debug.getmetatable(value), "")
end

return pure
