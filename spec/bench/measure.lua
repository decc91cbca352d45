-- Runs the sides of a comparison in turn, each run in a process of its own, and takes medians.
local measure = {}

local ROUNDS = tonumber(os.getenv "ROUNDS") or 7

---@param command string prints one number
---@return number
function measure.once(command)
  local pipe = assert(io.popen(command))
  local output = pipe:read "a"
  assert(pipe:close(), command .. " failed")
  return tonumber(output) or error(command .. " printed " .. output)
end

---@param samples number[]
---@return number
local function median(samples)
  table.sort(samples)
  return samples[(#samples + 1) // 2]
end

---@param commands string[]
---@param rounds? integer
---@return number[]
function measure.medians(commands, rounds)
  local samples = {}
  for _ = 1, math.min(rounds or ROUNDS, ROUNDS) do
    for side, command in ipairs(commands) do
      samples[side] = samples[side] or {}
      table.insert(samples[side], measure.once(command))
    end
  end
  for side in ipairs(commands) do
    samples[side] = median(samples[side])
  end
  return samples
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
