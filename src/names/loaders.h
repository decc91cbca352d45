/* The modules that a script has from somewhere other than a file: from package.preload, or from a
 * searcher of its own. Their loaders travel as one blob of bytecode, beside the search paths. */
#pragma once

#include "base/blob.h"
#include "base/platform.h"
#include "value/transfer_cache.h"

/* ---- In a script: collect_loaders.c ---- */

/* Sets `cache->loaders`, which keeps its address unless its contents change. It may call the
 * script's searchers, and may raise. The package table is on top of the stack. False if a module
 * could be loaded by those without the cache being told. */
bool loaders_collect(lua_State *L, struct transfer_cache *cache);

/* For the __newindex of package.loaded, in its frame. */
void loaders_note_module(lua_State *L, struct transfer_cache *cache);

/* Whether package.preload is as it was then. */
bool loaders_are_unchanged(lua_State *L, const struct transfer_cache *cache);

/* ---- In a task: loaders.c ---- */

/* Those of the script that the present task came from, and those that came with the value that is
 * being unpacked. They may be NULL, here and below. */
extern THREAD_LOCAL struct blob *loaders_current, *loaders_lent;

/* In the blob, each is its module's name, this header and its `reason`. Then come its second
 * argument, its upvalues and its bytecode. Such a value is a struct loader_upvalue, and for a
 * string its bytes. */
struct loader_header {
    uint64_t size, hash; /* of all that follows */
};

struct loader_upvalue {
    int64_t type; /* Lua's; LUA_TTABLE for the globals, or UPVALUE_INTEGER */
    union {
        lua_Integer integer;
        lua_Number real;
    };
};
enum { UPVALUE_INTEGER = LUA_NUMTYPES, END_OF_UPVALUES };

#define OTHER_MODULES "" /* the name of a loader whose reason is for any module that has none */

struct loader {
    uint64_t hash;      /* 0 if there is none */
    const char *reason; /* why it could not travel, if it has no code */
    const char *code, *end;
};

struct loader loaders_find(const struct blob *loaders, const char *module);

/* For one that has code. These push its function and its second argument, or raise. */
void loader_push(lua_State *L, const struct loader *loader);
void loader_push_argument(lua_State *L, const struct loader *loader);

/* Of the searcher on top of the stack. Lua's own have the package table as their upvalue, as ours
 * do. */
bool searcher_is_standard(lua_State *L, int package);
