/* What those tests share that also use Lua. */
#pragma once

#include "c/api.h"

#include <lauxlib.h>
#include <lualib.h>

static inline tidepool_task *run_source(tidepool_pool *pool, const char *source)
{
    tidepool_task *task;
    OK(tidepool_submit_source(pool, source, NULL, 0, NULL, &task));
    return task;
}

static inline lua_State *open_state(void)
{
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    luaL_requiref(L, "tidepool", luaopen_tidepool, true);
    lua_pop(L, 1);
    return L;
}

static inline void run(lua_State *L, const char *source)
{
    if (luaL_dostring(L, source)) {
        check_failed(luaL_tolstring(L, -1, NULL), source, 0);
    }
}
