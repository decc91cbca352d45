-- Runs the sides of a comparison in turn, each run in a process of its own, and takes medians.
local measure = {}

local ROUNDS = tonumber(os.getenv "ROUNDS") or 11

---@param command string prints one number
---@return number
local function once(command)
  local pipe = assert(io.popen(command))
  local output = pipe:read "a"
  assert(pipe:close(), command .. " failed")
  return tonumber(output) or error(command .. " printed " .. output)
end

measure.once = once

---@param samples number[]
---@return number
local function median(samples)
  table.sort(samples)
  return samples[(#samples + 1) // 2]
end

---@param command string
---@return number
function measure.alone(command) return median { once(command), once(command), once(command) } end

---A machine's speed drifts, so a ratio is taken within each round and never between the medians.
---@param command string
---@param other string
---@param rounds? integer fewer than usual, for a slow row
---@return { ours: number, other: number, ratio: number } medians
function measure.beside(command, other, rounds)
  local ours, others, ratios = {}, {}, {}
  for round = 1, rounds or ROUNDS do
    ours[round], others[round] = once(command), once(other)
    ratios[round] = ours[round] / others[round]
  end
  return { ours = median(ours), other = median(others), ratio = median(ratios) }
end

---@param field string of /proc/self/status
---@return number KiB
function measure.memory(field)
  local file <close> = assert(io.open "/proc/self/status")
  return tonumber(file:read("a"):match(field .. ":%s*(%d+)"))
end

---Runs the case that the script's arguments name, and prints its figure.
---@param cases table<string, fun(...): number>
function measure.main(cases, name, ...)
  local arguments = { ... }
  for index, word in ipairs(arguments) do
    arguments[index] = tonumber(word) or word
  end
  print(cases[name](table.unpack(arguments)))
end

return measure
