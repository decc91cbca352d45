-- Counts the words in many text files, and shows the pool grow and shrink. For one large file, the
-- items would be tidepool.lines(path).
--   tidepool examples/word_count.lua README.md docs/*.md
local tidepool = require "tidepool"

---Bytes above ASCII count as letters.
---@param counts table<string, integer>
---@param path string
local function count_words(counts, path)
  for line in tidepool.lines(path) do
    for word in line:lower():gmatch "[%a\128-\255]+" do
      counts[word] = (counts[word] or 0) + 1
    end
  end
end

---@param counts table<string, integer>
---@param more table<string, integer>
local function add(counts, more)
  for word, count in pairs(more) do
    counts[word] = (counts[word] or 0) + count
  end
end

local pool <close> = tidepool.new { keep_alive = 0.2 }

---@param moment string
local function show(moment)
  local stats = pool:stats()
  print(("%-10s %d workers, %d tasks done"):format(moment, stats.workers, stats.completed))
end

show "at first:"
local totals, ranking, sum = pool:reduce({}, count_words, add, arg), {}, 0
show "finished:"
repeat
  tidepool.sleep(0.25)
until pool:stats().workers == 0
show "later:"

for word, count in pairs(totals) do
  ranking[#ranking + 1], sum = word, sum + count
end
table.sort(
  ranking,
  function(a, b) return totals[a] > totals[b] or totals[a] == totals[b] and a < b end
)
print(("\n%d words in %d files"):format(sum, #arg))
for place = 1, math.min(5, #ranking) do
  print(("%7d %s"):format(totals[ranking[place]], ranking[place]))
end
