/* What the process knows of C functions that a module may call as it loads. */
#pragma once

#include <lua.h>

/* Those after PURE are pure for some arguments, or once their input is noted: see load_watch.c.
 * lua/tidepool/pure.lua lists functions in this order. */
enum purity {
    IMPURE,
    PURE, /* it touches nothing outside its state */
    READS_VARIABLE,
    OPENS_FILE,
    READS_FILE,
    USES_FILE,
    READS_LINE,
    SEARCHES_PATH,
    SEARCHES_C,
    SEARCHES_C_ROOT,
    SETS_METATABLE
};

void purity_set(lua_CFunction function, enum purity purity); /* NULL is harmless */
void purity_set_all(lua_State *L, enum purity purity);       /* of the table on top of the stack */
enum purity purity_of(lua_CFunction function);
