/* Notices the globals that a task reads and does not have, since the script may have them. */
#pragma once

#include <lua.h>

enum { GLOBAL_NAME_SIZE = 48, KEPT_GLOBALS = 8 };

/* The latest that one task has read. */
struct missing_globals {
    unsigned reads;
    unsigned count; /* may be more than are kept */
    char names[KEPT_GLOBALS][GLOBAL_NAME_SIZE];
};

void globals_install(lua_State *L);

/* Pushes those that may have caused the error at `index`, each followed by a space. */
void globals_push_suspects(lua_State *L, int index);
