-- The scripts that change a queue, each in one step. docs/queue-format.md describes what they keep.
--
-- Each gets the queue's own keys, and then those of its jobs. It is safe to repeat after a lost reply,
-- and does a bounded amount of work, since it blocks the server.
---@type any, any, fun(name: string): any
local _, _, import = ...

local scripts = {}
for _, file in ipairs { "client_scripts", "input_scripts", "consumer_scripts" } do
  for name, body in pairs(import(file)) do
    scripts[name] = import "script_common" .. body
  end
end

return scripts
