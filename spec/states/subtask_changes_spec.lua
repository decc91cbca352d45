-- A task copies a module only when it requires it, so it must pass on changes that it has not seen.
local helpers = require "spec.helpers"

-- Each is what the script does for `n`, and what then gives `n`.
local CHANGES = {
  ["a module's field"] = { "require('m').field = n", "require('m').field" },
  ["a module's nested field"] = { "require('m').nested.field = n", "require('m').nested.field" },
  ["a module's local"] = { "require('m').set(n)", "require('m').get()" },
  ["a module that is replaced"] = { "package.loaded.m = { field = n }", "require('m').field" },
  ["a new module"] = { "N, package.loaded['m' .. n] = n, { n }", "require('m' .. N)[1]" },
  ["a loader"] = { "package.preload.late = load('return ' .. n)", "package.preload.late()" },
  ["a local class"] = { "function Class.get() return n end", "Class.get()" },
  ["a global"] = { "SETTING = { n }", "SETTING[1]" },
  ["the standard library"] = { "math.setting = n", "math.setting" },
  ["a setting of cjson"] = {
    "require('cjson').encode_max_depth(n)",
    "require('cjson').encode_max_depth()",
  },
}

local PROGRAM = [[
package.loaded.m = load "local kept return { nested = {}, set = function(n) kept = n end, get = function() return kept end }"()
local Class = {}
Class.__index = Class
local function change(n) %s end
local function read() return %s end
local function within(body)
  return function() local inner <close> = tidepool.single() return body(inner) end
end
local subtask = within(function(inner) return inner:submit(read):get() end)
local tasks = {
  subtask,
  within(function(inner) return inner:submit(subtask):get() end),
  within(function(inner) return inner:map(read, { 1, 2 })[2] end),
  within(function(inner) return inner:actor(function() return { read = read } end):call("read"):get() end),
  within(function(inner) for _ = 1, 20 do inner:submit(read) end return inner:submit(read):get() end),
}
local n = 0
for _, options in ipairs { {}, { reuse_state = true } } do
  local pool <close> = tidepool.new(options)
  for place, task in ipairs(tasks) do
    for round = 1, 12 do
      n = n + 1
      change(n)
      for _ = 0, round %% 4 do
        local seen = round %% 3 == 0 and pool:map(task, { 1, 2 })[2] or pool:submit(task):get()
        assert(seen == n, ("task %%d saw %%s, not %%d"):format(place, seen, n))
      end
    end
  end
end
print(n)]]

describe("a subtask sees the script's latest change to", function()
  for name, change in pairs(CHANGES) do
    it(name, function()
      local run = helpers.script(PROGRAM:format(change[1], change[2]))
      assert.same({ status = 0, out = "120\n", err = "" }, run)
    end)
  end
end)
