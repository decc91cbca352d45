rockspec_format = "3.0"
package = "tidepool"
version = "dev-1"

-- For `luarocks make` in a checkout.
source = { url = "git+file://." }

description = {
  summary = "An elastic pool for isolated Lua tasks, on threads, processes or machines",
  license = "MIT",
}

supported_platforms = { "linux" }
-- LuaRocks cannot tell 5.4.3 from 5.4.4, so the build refuses an older Lua, and gives the reason.
dependencies = { "lua >= 5.4, < 5.6" }

build = {
  type = "make",
  build_target = "build/bin/tidepool build/lua/tidepool.so build/lua/tidepool/redis.so",
  build_variables = { CFLAGS = "$(CFLAGS)", LUA_CFLAGS = "-I$(LUA_INCDIR)" },
  install_pass = false,
  install = {
    bin = { "build/bin/tidepool" },
    lib = { tidepool = "build/lua/tidepool.so", ["tidepool.redis"] = "build/lua/tidepool/redis.so" },
  },
  copy_directories = { "docs", "examples" },
}

test = { type = "command", command = "make test" }
