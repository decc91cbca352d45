#!/usr/bin/env tidepool
-- Runs busted's spec files side by side, each in a process of its own, and keeps each file's output
-- together. It fails if any file does. Other options go to busted, as --name=value.
--   tidepool parallel_busted.lua [--jobs=N] [--busted=COMMAND] [OPTION...] [FILE or FOLDER...]
local tidepool = require "tidepool"

local own, options, places = { jobs = 2 * tidepool.cpus(), busted = "busted" }, {}, {}
for _, word in ipairs(arg) do
  local name, value = word:match "^%-%-(%a+)=(.*)"
  if own[name] then
    own[name] = value
  else
    table.insert(word:find "^%-" and options or places, word)
  end
end

local files = {}
for _, place in ipairs(#places > 0 and places or { "spec" }) do
  local found = tidepool.run { "find", place, "-name", "*_spec.lua", "-print0" }
  assert(found.stdout ~= "", "no spec files in " .. place)
  for file in found.stdout:gmatch "[^%z]+" do
    files[#files + 1] = file
  end
end
table.sort(files)

local function run_file(file)
  local began = tidepool.now()
  local script = "exec " .. own.busted .. ' "$@" 2>&1'
  local words = { "sh", "-c", script, "sh", "--output=plainTerminal", file, table.unpack(options) }
  local result = tidepool.run(words)
  result.seconds = tidepool.now() - began
  return result
end

local SUMMARY = "(%d+) success%a* / (%d+) failures? / (%d+) errors? / (%d+) pending[^\n]*\n"
local pool <close> = tidepool.new { max_workers = math.tointeger(tonumber(own.jobs)) }
local totals, have_all_passed, began = { 0, 0, 0, 0 }, true, tidepool.now()
for index, ok, result in pool:with({ ordered = false }):imap(run_file, files) do
  assert(ok, result)
  local counts = { result.stdout:match(SUMMARY) }
  -- A file that crashes, or exits early, prints no counts.
  local has_passed = result.ok and #counts > 0
  for kind = 1, #totals do
    totals[kind] = totals[kind] + tonumber(counts[kind] or kind == 3 and 1 or 0)
  end
  have_all_passed = have_all_passed and has_passed
  print(("%-6s %s (%.1f s)"):format(has_passed and "ok" or "FAILED", files[index], result.seconds))
  io.write((result.stdout:gsub(SUMMARY, ""):gsub("^[-+*.]*\n", ""))):flush()
end

local line = "%d successes / %d failures / %d errors / %d pending : %.1f seconds"
print(line:format(totals[1], totals[2], totals[3], totals[4], tidepool.now() - began))
os.exit(have_all_passed)
