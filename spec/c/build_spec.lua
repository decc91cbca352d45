local helpers = require "spec.helpers"

describe("the build #plain", function()
  local function compile_against(release)
    local folder <close> = helpers.folder()
    local header = "#include_next <lauxlib.h>\n#undef LUA_VERSION_RELEASE_NUM\n"
    helpers.write(folder "lauxlib.h", header .. "#define LUA_VERSION_RELEASE_NUM " .. release)
    local command = "cc -E -I%s $(pkg-config --cflags %s) src/transfer/lua_versions.h"
    return helpers.shell(command:format(folder.path, os.getenv "TIDEPOOL_LUA_PC" or "lua5.4"))
  end

  it("refuses a Lua before 5.4.4, with the reason", function()
    assert.equal(0, compile_against(50404).status)
    local result = compile_against(50403)
    assert.equal(1, result.status)
    helpers.contains(result.err, "needs Lua 5.4.4 or later: before that, a finalizer")
  end)
end)

-- Debian's archives stand for that Lua, so the library must have been built for Debian's.
describe("an application with a Lua of its own #plain #needs_own_executor", function()
  if (os.getenv "TIDEPOOL_LUA_PC" or "lua5.4") ~= "lua5.4" then return end

  local function run(compiler, archive, library)
    local folder <close> = helpers.folder()
    local command = "cc -c -Isrc $(pkg-config --cflags lua5.4) spec/fixtures/own_lua.c -o %s.o && "
      .. "%s %s.o %s -l:%s -Wl,--exclude-libs,ALL,-rpath,$PWD/%s/lib -pthread -ldl -lm -o %s && %s"
    local program = folder "app"
    local result = helpers.shell(
      command:format(
        program,
        compiler,
        program,
        helpers.build .. "/lib/" .. library,
        archive,
        helpers.build,
        program,
        program
      )
    )
    assert.same({ 0, "" }, { result.status, result.err })
    return result.out
  end

  for language, how in pairs { C = { "cc", "liblua5.4.a" }, ["C++"] = { "c++", "liblua5.4-c++.a" } } do
    it(
      "built as " .. language .. " is refused by the shared library at each call",
      function()
        assert.equal(3, helpers.count(run(how[1], how[2], "libtidepool.so"), "another copy of Lua"))
      end
    )

    it(
      "built as " .. language .. " works with the static library",
      function() assert.equal("accepted\naccepted\nraised\n", run(how[1], how[2], "libtidepool.a")) end
    )
  end
end)
