/* Finds and compiles Lua modules. A file is compiled once for the process. The chunk of a module
 * that tasks require as they run can also wait, loaded and not yet run, in their image. */
#pragma once

#include <lua.h>
#include <stdbool.h>

/* The files of lua/tidepool, as the build embeds them. Ends with a NULL name. */
struct built_in {
    const char *name;
    const char *source;
};
extern const struct built_in built_ins[];

/* Pushes the chunk of one of those. */
void search_load_built_in(lua_State *L, const char *name);

/* Takes the place of Lua's searcher for Lua files. The package table is on top of the stack. */
void search_install(lua_State *L);

/* Visits the files that package.searchpath would try, until `visit` gives true. Then it pushes that
 * path and gives true. */
bool search_each_file(lua_State *L, const char *name, const char *templates, const char *separator,
                      const char *replacement, bool (*visit)(const char *path, void *data),
                      void *data);

/* Loads the file's chunk for a later `require`, unless it cannot be compiled. */
void search_keep_chunk(lua_State *L, const char *path);
void search_drop_chunks(lua_State *L); /* never raises */
