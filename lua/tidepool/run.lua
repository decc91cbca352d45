-- tidepool.run: checks the arguments, for src/bind/run_command.c.
---@type tidepool.Core
local core = ...

---@param value any
---@param what string
---@return string
local function check_text(value, what)
  if type(value) ~= "string" and type(value) ~= "number" then
    core.raise_at_caller(("%s must be a string or a number (got %s)"):format(what, type(value)))
  end
  if tostring(value):find("\0", 1, true) then
    core.raise_at_caller(("%s cannot hold a zero byte"):format(what))
  end
  return tostring(value)
end

---@param argv any
---@return string[]
local function check_words(argv)
  if type(argv) ~= "table" and not core.is_shared(argv) or argv[1] == nil then
    core.raise_at_caller(
      ('tidepool.run takes a list of words, as in { "ls", "-l" } (got %s)'):format(
        type(argv) == "table" and "none" or type(argv)
      )
    )
  end
  local words = {}
  for key in pairs(argv) do
    if math.type(key) ~= "integer" then
      core.raise_at_caller(
        ("the command has the key '%s': options go in a second table"):format(key)
      )
    end
    words[#words + 1] = check_text(argv[#words + 1], ("word %d of the command"):format(#words + 1))
  end
  return words
end

---@param env table
---@return table<string, string>
local function check_variables(env)
  local variables = {}
  for name, value in pairs(env) do
    if type(name) ~= "string" or not name:find "^[^=\0]+$" then
      core.raise_at_caller(("option 'env' has '%s', which cannot name a variable"):format(name))
    end
    variables[name] = check_text(value, ("'%s' of option 'env'"):format(name))
  end
  return variables
end

return {
  ---@param argv string[]
  ---@param given? tidepool.RunOptions
  ---@return tidepool.RunResult
  run = function(argv, given)
    local words = check_words(argv)
    if given == nil then return core.run(words) end
    local options = core.import("options").check("tidepool.run", given)
    return core.run(words, options.input, options.cwd, options.env and check_variables(options.env))
  end,
}
