-- Work that tidepool and its peers both do.
local work = {}

function work.records(count)
  local records = {}
  for i = 1, count do
    records[i] = { id = i, score = i / 4, name = "record " .. i, tags = { i, i + 1, i + 2 } }
  end
  return records
end

function work.check_records(records, count)
  local last = records[count]
  assert(#records == count and last.name == "record " .. count and last.tags[3] == count + 2)
end

-- Each of these comes with the answer that it must give.
work.heavy = {
  arithmetic = {
    [[local sum = 0 for i = 1, 5000000 do sum = (sum * 31 + i) % 1000003 end return sum]],
    391530,
  },
  tables = {
    [[
    local function tree(depth) return depth == 0 and {} or { tree(depth - 1), tree(depth - 1) } end
    local function count(node) return node[1] and 1 + count(node[1]) + count(node[2]) or 1 end
    local total = 0
    for _ = 1, 10 do total = total + count(tree(14)) end
    return total]],
    327670,
  },
}

function work.matrix(size)
  local rows = {}
  for row = 1, size do
    rows[row] = {}
    for column = 1, size do
      rows[row][column] = (row * 7 + column * 3) % 11 + 0.5
    end
  end
  return rows
end

-- Returns a function that gives one row of the product.
function work.multiplier(left, right)
  return function(index)
    local row, result, size = left[index], {}, #left
    for column = 1, size do
      local sum = 0
      for k = 1, size do
        sum = sum + row[k] * right[k][column]
      end
      result[column] = sum
    end
    return result
  end
end

-- Real files for luacheck: the installed Lua modules.
function work.lua_files()
  local files = {}
  for path in io.popen("find -L /usr/share/lua/5.1 -name '*.lua' | sort"):lines() do
    files[#files + 1] = path
  end
  assert(#files >= 200, "too few Lua files")
  return files
end

-- Debian installs luacheck for Lua 5.1 alone, though it runs on any.
function work.checker()
  package.path = package.path .. ";/usr/share/lua/5.1/?.lua;/usr/share/lua/5.1/?/init.lua"
  local luacheck = require "luacheck"
  return function(path)
    local file <close> = assert(io.open(path))
    return luacheck.check_strings({ file:read "a" }).warnings
  end
end

work.HEAVY_TASKS = 16

work.MODULES = [[return require "dkjson", require "pl.List", require "pl.stringx"]]

function work.identity(value) return value end

function work.nap(value)
  require("tidepool").sleep(0.01)
  return value
end

function work.counter(last)
  local count = 0
  return function()
    count = count + 1
    return count <= last and count or nil
  end
end

return work
