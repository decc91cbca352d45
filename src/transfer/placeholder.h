/* What a task has in the place of a value that stayed in its submitter. It is true, it is equal
 * only to itself, and `type` gives the real value's. Any other use fails the task, with the cure.
 */
#pragma once

#include <lua.h>
#include <stdbool.h>

struct placeholder {
    const char *marker;
    int type;
    bool is_withheld; /* a global that could have travelled, had anything named it */
};

/* Replaces the text on top of the stack: the global's name if it is withheld, else the reason. */
void placeholder_push(lua_State *L, int type, bool is_withheld);

/* NULL if the value is none. */
const struct placeholder *placeholder_at(lua_State *L, int index);

const char *placeholder_push_reason(lua_State *L, int index);
_Noreturn void placeholder_fail(lua_State *L, int index);
