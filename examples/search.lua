-- Finds the lines that contain some text, in every file of a directory tree.
--   tidepool examples/search.lua text directory
local lfs = require "lfs"
local tidepool = require "tidepool"

local text, root = assert(arg[1], "usage: search.lua text [directory]"), arg[2] or "."

---@param directory string
local function walk(directory)
  for name in lfs.dir(directory) do
    local path = directory .. "/" .. name
    local mode = lfs.symlinkattributes(path, "mode")
    if mode == "file" then coroutine.yield(path) end
    if mode == "directory" and name ~= "." and name ~= ".." then walk(path) end
  end
end

---@param path string
---@return string
local function search(path)
  local found, number = {}, 0
  for line in io.lines(path) do
    number = number + 1
    if line:find(text, 1, true) then
      found[#found + 1] = ("%s:%d:"):format(path, number) .. line:gsub("\r$", "") .. "\n"
    end
  end
  return table.concat(found)
end

local pool <close> = tidepool.new()
for _, ok, result in pool:imap(search, coroutine.wrap(walk), root) do
  (ok and io.stdout or io.stderr):write(ok and result or result .. "\n")
end
