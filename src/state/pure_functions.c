#include "state/modules.h"

#include "os/hash.h"

#include <stdatomic.h>

enum { SLOTS = 1024, PROBES = 32 };

static _Atomic lua_CFunction functions[SLOTS]; /* only ever filled, so it needs no lock */
static _Atomic uint8_t purities[SLOTS];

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

void purity_set(lua_CFunction function, enum purity purity)
{
    for (_Atomic lua_CFunction *slot; function && (slot = slot_for(function));) {
        atomic_compare_exchange_strong(slot, &(lua_CFunction){NULL}, function);
        if (*slot == function) {
            purities[slot - functions] = (uint8_t)purity;
            return;
        }
    }
}

void purity_set_all(lua_State *L, enum purity purity)
{
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        purity_set(lua_tocfunction(L, -1), purity);
    }
}

enum purity purity_of(lua_CFunction function)
{
    _Atomic lua_CFunction *slot = slot_for(function);
    return slot && *slot == function ? purities[slot - functions] : IMPURE;
}
