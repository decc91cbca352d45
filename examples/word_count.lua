-- Counts the words in text files, a task for each file, and shows the pool grow and shrink.
--   tidepool examples/word_count.lua README.md docs/*.md
local tidepool = require "tidepool"

---A local helper travels with the task that uses it. Bytes above ASCII count as letters.
---@param text string
---@return fun(): string?
local function words(text) return text:gsub("^\xEF\xBB\xBF", ""):lower():gmatch "[%a\128-\255]+" end

---@param path string
---@return table<string, integer>
local function count_words(path)
  local file <close> = assert(io.open(path))
  local counts = {}
  for word in words(assert(file:read "a")) do
    counts[word] = (counts[word] or 0) + 1
  end
  return counts
end

local pool <close> = tidepool.new { max_workers = 4, keep_alive = 0.2 }

---@param moment string
local function show(moment)
  local stats = pool:stats()
  print(("%-10s %d workers, %d tasks queued"):format(moment, stats.workers, stats.queued))
end

show "at first:"
local futures = {}
for index, path in ipairs(arg) do
  futures[index] = pool:submit(count_words, path)
end
show "submitted:"

local totals, ranking, sum = {}, {}, 0
for _, counts in ipairs(tidepool.all(futures)) do
  for word, count in pairs(counts) do
    if not totals[word] then ranking[#ranking + 1] = word end
    totals[word], sum = (totals[word] or 0) + count, sum + count
  end
end
show "finished:"
repeat
  tidepool.sleep(0.25)
until pool:stats().workers == 0
show "later:"

table.sort(
  ranking,
  function(a, b) return totals[a] > totals[b] or totals[a] == totals[b] and a < b end
)
print(("\n%d words in %d files"):format(sum, #arg))
for place = 1, math.min(5, #ranking) do
  print(("%7d %s"):format(totals[ranking[place]], ranking[place]))
end
