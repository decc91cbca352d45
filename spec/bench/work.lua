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

work.HEAVY_TASKS = 16

work.MODULES = [[return require "dkjson", require "pl.List", require "pl.stringx"]]

return work
