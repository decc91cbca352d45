/* Loading modules in tasks: Lua files are compiled once for the process, and C libraries stay. */
#pragma once

#include <lua.h>

/* The files of lua/tidepool, as the build embeds them. Ends with a NULL name. */
struct built_in {
    const char *name;
    const char *source;
};
extern const struct built_in built_ins[];

/* Pushes the chunk of one of those. */
void modules_load_built_in(lua_State *L, const char *name);

void modules_install(lua_State *L);
