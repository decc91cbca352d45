-- Makes a spec of each test that a C program lists.
local assert = require "luassert"
local busted = require "busted"
local helpers = require "spec.helpers"

local programs = {}

function programs.run(program, test)
  local folder <close> = helpers.folder()
  local effort = helpers.is_sanitized and "STRIDE=11 SEEDS=30 ARENA_SEEDS=4" or ""
  return helpers.shell(("SCRATCH=%s %s %s %s"):format(folder.path, effort, program, test or ""))
end

-- With `parts`, only every so many tests, from the `part`th on.
function programs.describe(name, part, parts)
  busted.describe("C: " .. name .. " #needs_own_executor", function()
    local program, number = ("%s/spec/c/%s"):format(helpers.build, name), 0
    local listing = programs.run(program)
    assert(listing.status == 0 and listing.out ~= "", "`make specs` builds " .. program)
    for test in listing.out:gmatch "%S+" do
      number = number + 1
      if not parts or number % parts == part % parts then
        busted.it(test:gsub("_", " ") .. "", function()
          local result = programs.run(program, test)
          assert.equal(0, result.status, result.err:match "[^\r]*$")
        end)
      end
    end
  end)
end

return programs
