-- Runs each Lua file of a folder as an untrusted plugin, and reports on it. `make demo-plugins` runs
-- it on examples/plugins, with the native library of examples/modules.
local lfs = require "lfs"
local tidepool = require "tidepool"

local folder = arg[1] or error("usage: run_plugins.lua FOLDER", 0)

local pool <close> = tidepool.new {
  isolation = "process",
  sandbox = true,
  init = function() require "fragile" end, -- the only module that plugins get
  max_tasks = 1, -- so that no plugin meets a process that another has corrupted
  timeout = 1,
  memory_limit = 20e6,
}

local plugins = {}
for name in lfs.dir(folder) do
  if name:find "%.lua$" then
    local file <close> = assert(io.open(folder .. "/" .. name, "rb"))
    -- `load` takes neither a byte order mark nor a #! line.
    local source = assert(file:read "a"):gsub("^\xEF\xBB\xBF", ""):gsub("^#", "--")
    plugins[#plugins + 1] = { name = name, source = source }
  end
end
if #plugins == 0 then error(folder .. " has no .lua file", 0) end
table.sort(plugins, function(one, other) return one.name < other.name end)

local function run(plugin) return tostring(assert(load(plugin.source, "=" .. plugin.name))()) end

for index, ok, value in pool:imap(run, plugins) do
  local text = (ok and value or value.message):gsub("%c", "?")
  print(("%-12s %-8s %s"):format(plugins[index].name, ok and "ok" or value.kind, text))
end
