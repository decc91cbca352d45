local helpers = require "spec.helpers"

describe("the build #plain", function()
  local function compile_against(release)
    local folder <close> = helpers.folder()
    local header = "#include_next <lauxlib.h>\n#undef LUA_VERSION_RELEASE_NUM\n"
    helpers.write(folder "lauxlib.h", header .. "#define LUA_VERSION_RELEASE_NUM " .. release)
    local command = "cc -E -I%s $(pkg-config --cflags %s) src/value/lua_versions.h"
    return helpers.shell(command:format(folder.path, os.getenv "TIDEPOOL_LUA_PC" or "lua5.4"))
  end

  it("refuses a Lua before 5.4.4, with the reason", function()
    assert.equal(0, compile_against(50404).status)
    local result = compile_against(50403)
    assert.equal(1, result.status)
    helpers.contains(result.err, "needs Lua 5.4.4 or later: before that, a finalizer")
  end)
end)
