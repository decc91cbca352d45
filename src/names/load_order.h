/* The order in which a state has loaded its modules, since tidepool began to watch. */
#pragma once

#include <lua.h>
#include <stdint.h>

/* For the __newindex of package.loaded, in its frame. */
void load_order_note(lua_State *L);

/* Higher for a module that began to load later, and 0 for one that was there before the watch. */
lua_Integer load_order_rank(lua_State *L, const char *module);

/* When it was last loaded again, or 0. */
int64_t load_order_reloaded_at(lua_State *L, const char *module);
