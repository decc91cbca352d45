#include "transfer/identity.h"

#include "os/assertions.h"
#include "transfer/weak_table.h"

#include <stdatomic.h>

static const char slots_key;
static atomic_uint_fast64_t last_number = FIRST_NUMBER;

void identity_number_after(uint64_t number)
{
    last_number = number;
}

uint64_t identity_next_number(void)
{
    return atomic_fetch_add(&last_number, NUMBER_STEP) + NUMBER_STEP;
}

int state_slot_push(lua_State *L, enum state_table which)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &slots_key) != LUA_TTABLE) {
        return LUA_TNIL;
    }
    int type = lua_rawgeti(L, -1, which);
    lua_replace(L, -2);
    return type;
}

void state_slot_set(lua_State *L, enum state_table which)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &slots_key) != LUA_TTABLE) {
        lua_createtable(L, STATE_SLOTS, 0);
        lua_copy(L, -1, -2);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &slots_key);
    }
    lua_insert(L, -2);
    lua_rawseti(L, -2, which);
    lua_pop(L, 1);
}

void state_table_push(lua_State *L, enum state_table which)
{
    if (state_slot_push(L, which) == LUA_TTABLE) {
        return;
    }
    if (which <= LAST_WEAK_VALUES) {
        push_weak_table(L, which <= LAST_WEAK_KEYS ? "k" : "v");
    } else {
        lua_newtable(L);
    }
    lua_copy(L, -1, -2);
    state_slot_set(L, which);
}

int state_table_get(lua_State *L, enum state_table which, int key)
{
    if (state_slot_push(L, which) != LUA_TTABLE) {
        return LUA_TNIL;
    }
    int type = raw_lookup(L, -2, key);
    lua_replace(L, -2);
    return type;
}

void state_table_add(lua_State *L, enum state_table which, int member)
{
    ASSERT(member > 0);
    state_table_push(L, which);
    lua_pushboolean(L, true);
    raw_store(L, lua_gettop(L) - 1, member);
    lua_pop(L, 1);
}

void *state_slot_pointer(lua_State *L, enum state_table which)
{
    state_slot_push(L, which);
    void *pointer = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return pointer;
}

bool state_slot_flag(lua_State *L, enum state_table which)
{
    state_slot_push(L, which);
    bool flag = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return flag;
}

void state_slot_set_flag(lua_State *L, enum state_table which, bool flag)
{
    lua_pushboolean(L, flag);
    state_slot_set(L, which);
}
