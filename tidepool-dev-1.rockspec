rockspec_format = "3.0"
package = "tidepool"
version = "dev-1"

-- For `luarocks make` in a checkout.
source = { url = "git+file://." }

description = {
  summary = "An elastic pool for isolated Lua tasks, on threads, processes or machines",
  license = "MIT",
}

supported_platforms = { "linux", "macosx", "freebsd" }
-- LuaRocks cannot tell 5.4.3 from 5.4.4, so the build refuses an older Lua, and gives the reason.
dependencies = { "lua >= 5.4, < 5.6" }

build = {
  type = "make",
  build_target = "rock",
  build_variables = {
    CFLAGS = "$(CFLAGS)",
    LUA = "$(LUA)",
    LUA_CFLAGS = "-I$(LUA_INCDIR)",
    LUA_LIBS = "",
  },
  install_pass = false,
  install = {
    bin = { "build/rock/tidepool" },
    lib = { tidepool = "build/rock/tidepool.so", ["tidepool.redis"] = "build/lua/tidepool/redis.so" },
  },
  copy_directories = { "docs", "examples" },
}

-- A wrapper would run LUA_INIT in every worker process.
deploy = { wrap_bin_scripts = false }

test = { type = "command", command = "make test" }
