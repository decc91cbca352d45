#include "stdlib/pure_functions.h"

#include "base/hash.h"

#include <stdatomic.h>

enum { SLOTS = 1024, PROBES = 32 };

static _Atomic lua_CFunction functions[SLOTS]; /* only ever filled, so it needs no lock */

/* Its slot, or a free one, or NULL. */
static _Atomic lua_CFunction *slot_for(lua_CFunction function)
{
    uint64_t first = hash_mix((uintptr_t)function);
    for (uint64_t probe = 0; probe < PROBES; probe++) {
        _Atomic lua_CFunction *slot = &functions[(first + probe) % SLOTS];
        lua_CFunction present = *slot;
        if (!present || present == function) {
            return slot;
        }
    }
    return NULL;
}

void pure_functions_add(lua_CFunction function)
{
    for (_Atomic lua_CFunction *slot;
         function && (slot = slot_for(function)) && *slot != function;) {
        atomic_compare_exchange_strong(slot, &(lua_CFunction){NULL}, function);
    }
}

void pure_functions_add_all(lua_State *L)
{
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        pure_functions_add(lua_tocfunction(L, -1));
    }
}

bool pure_functions_include(lua_CFunction function)
{
    _Atomic lua_CFunction *slot = slot_for(function);
    return slot && *slot == function;
}
