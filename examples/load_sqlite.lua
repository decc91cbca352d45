-- Loads files of "name,amount" lines into SQLite, each in one transaction. A bad file fails alone:
-- its state is discarded, and the connection's end rolls its transaction back.
--   tidepool examples/load_sqlite.lua database file...
local tidepool = require "tidepool"

local database = assert(arg[1], "usage: load_sqlite.lua database file...")

local function connect()
  local connection = assert(require("luasql.sqlite3").sqlite3():connect(database, 60000))
  assert(connection:execute "CREATE TABLE IF NOT EXISTS payments (name TEXT, amount REAL)")
  _G.connection = connection
end

---@param path string
---@return integer rows
local function load_file(path)
  local connection, rows, number = _G.connection, 0, 0
  assert(connection:execute "BEGIN IMMEDIATE")
  for text in io.lines(path) do
    local line = text:gsub("^\xEF\xBB\xBF", ""):gsub("\r$", "")
    number = number + 1
    if line ~= "" then
      local name, amount = line:match "^([^%c]+),(%-?%d+%.?%d*)$"
      if not name then error(("line %d is not name,amount"):format(number), 0) end
      local insert = "INSERT INTO payments VALUES ('%s', %s)"
      rows = rows + assert(connection:execute(insert:format(connection:escape(name), amount)))
    end
  end
  assert(connection:execute "COMMIT")
  return math.tointeger(rows) --[[@as integer]]
end

local paths, failed = { select(2, ...) }, false
local pool <close> = tidepool.new { init = connect, reuse_state = "until_error" }
for index, ok, result in pool:imap(load_file, paths) do
  local output = ok and io.stdout or io.stderr
  output:write(paths[index], ": ", ok and result .. " rows" or result.message, "\n")
  failed = failed or not ok
end
os.exit(not failed, true)
