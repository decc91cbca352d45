#include "state/random.h"

#include "state/library.h"
#include "state/modules.h"
#include "transfer/identity.h"
#include "transfer/layout.h"
#include "transfer/standard.h"

struct generator *generator_find(lua_State *L)
{
    struct generator *generator = NULL;
    int top = lua_gettop(L);
    for (int i = 0; !generator && i < 2; i++, lua_settop(L, top)) {
        standard_push(L, standard_field(STD_MATH, i == 0 ? "random" : "randomseed"));
        bool has_one = lua_iscfunction(L, -1) && lua_getupvalue(L, -1, 1) &&
                       lua_rawlen(L, -1) == sizeof *generator;
        generator = has_one ? lua_touserdata(L, -1) : NULL;
    }
    return generator;
}

static uint64_t rotate(uint64_t word, int bits)
{
    return word << bits | word >> (64 - bits);
}

static uint64_t generator_next(struct generator *generator)
{
    uint64_t *words = generator->words;
    uint64_t drawn = rotate(words[1] * 5, 7) * 9;
    uint64_t third = words[2] ^ words[0];
    uint64_t fourth = words[3] ^ words[1];
    *generator = (struct generator){
        {words[0] ^ fourth, words[1] ^ third, third ^ words[1] << 17, rotate(fourth, 45)}};
    return drawn;
}

uint64_t seed_from_entropy(void)
{
    static THREAD_LOCAL uint64_t counter;
    counter = (counter ? counter : platform_entropy()) + GOLDEN_RATIO;
    return hash_pair(counter, counter) | 1;
}

uint64_t seed_draw(lua_State *L, struct transfer_cache *cache)
{
    struct generator *generator = cache->generator =
        cache->generator ? cache->generator : generator_find(L);
    if (!generator) {
        return seed_from_entropy();
    }
    uint64_t seed = generator_next(generator) | 1;
    cache->after_draw = generator->words[0];
    return seed;
}

/* In math.randomseed. Such a seed is meant to give the same numbers every time. */
static bool is_literal_seed(lua_State *L)
{
    int top = lua_gettop(L);
    lua_Debug caller;
    bool is_literal = lua_isinteger(L, 1) && lua_getstack(L, 1, &caller) &&
                      lua_getinfo(L, "f", &caller) && !lua_iscfunction(L, -1) &&
                      code_has_literal(lua_topointer(L, -1), lua_tointeger(L, 1));
    lua_settop(L, top);
    return is_literal;
}

/* ---- In a task ---- */

/* Lua's own choice of seed, the time and the state's address, is the same for many tasks. So is a
 * module's, if it goes by the clock. A literal one holds until the module has loaded. */
static int seed_in_task(lua_State *L)
{
    struct library *library = library_current();
    bool is_loading = modules_push_loading(L, 1) != 0;
    lua_pop(L, is_loading);
    if (is_loading && is_literal_seed(L)) {
        library->own_generator =
            library->is_seeded_by_module ? library->own_generator : *library->generator;
        library->is_seeded_by_module = true;
    } else if (is_loading || lua_isnone(L, 1)) {
        lua_settop(L, 0);
        push_wide(L, is_loading && !library->is_seeded_by_module
                         ? generator_next(library->generator)
                         : seed_from_entropy());
    }
    return lua_tocfunction(L, lua_upvalueindex(2))(L);
}

/* ---- In a script. DRAWS has the generator as it was last seen at 1. It has true for a module that
 * has drawn, and false for one that has set a literal seed first. ---- */

/* Pops a module's name, or nil. */
static void blame(lua_State *L)
{
    int name = lua_gettop(L);
    const struct generator *generator = generator_find(L);
    const struct transfer_cache *cache = transfer_cache_find(L);
    state_table_push(L, DRAWS);
    lua_rawgeti(L, name + 1, 1);
    lua_pushlstring(L, (const char *)generator, generator ? sizeof *generator : 0);
    if (generator && !lua_isnil(L, name) && lua_isstring(L, -2) && !lua_rawequal(L, -1, -2) &&
        !(cache && cache->after_draw == generator->words[0]) &&
        raw_lookup(L, name + 1, name) == LUA_TNIL) {
        lua_pushboolean(L, true);
        raw_store(L, name + 1, name);
    }
    lua_settop(L, name + 3);
    lua_rawseti(L, name + 1, 1);
    lua_settop(L, name - 1);
}

static void push_loading_or_nil(lua_State *L, int level)
{
    if (!modules_push_loading(L, level)) {
        lua_pushnil(L);
    }
}

void random_note_load(lua_State *L)
{
    push_loading_or_nil(L, 2); /* the one at 1 is only about to */
    blame(L);
}

bool random_module_has_drawn(lua_State *L)
{
    lua_pushvalue(L, 2);
    blame(L);
    state_table_push(L, DRAWS);
    raw_lookup(L, lua_gettop(L), 2);
    bool has_drawn = lua_toboolean(L, -1);
    lua_pushnil(L);
    raw_store(L, lua_gettop(L) - 2, 2);
    lua_pop(L, 2);
    return has_drawn;
}

static int seed_in_script(lua_State *L)
{
    int top = lua_gettop(L);
    push_loading_or_nil(L, 1);
    lua_pushvalue(L, -1);
    blame(L);
    state_table_push(L, DRAWS);
    if (!lua_isnil(L, top + 1) && raw_lookup(L, top + 2, top + 1) == LUA_TNIL &&
        is_literal_seed(L)) {
        lua_pushboolean(L, false);
        raw_store(L, top + 2, top + 1);
    }
    lua_settop(L, top);
    int results = lua_tocfunction(L, lua_upvalueindex(2))(L);
    lua_pushnil(L);
    blame(L);
    return results;
}

/* Pops the math library, and pushes the new function. Lua's runs in our frame, and looks for the
 * generator in its first upvalue. */
static void replace_randomseed(lua_State *L, lua_CFunction replacement)
{
    lua_getfield(L, -1, "randomseed");
    lua_getupvalue(L, -1, 1);
    lua_insert(L, -2);
    lua_pushcclosure(L, replacement, 2);
    lua_pushvalue(L, -1);
    lua_setfield(L, -3, "randomseed");
    lua_remove(L, -2);
}

void random_install(lua_State *L)
{
    lua_getglobal(L, "math");
    replace_randomseed(L, seed_in_task);
    lua_pop(L, 1);
}

void random_install_in_script(lua_State *L)
{
    int top = lua_gettop(L);
    int field = standard_field(STD_MATH, "randomseed");
    if (standard_push(L, STD_MATH) == LUA_TTABLE && raw_field(L, top + 1, "randomseed") &&
        standard_is_stock(field, lua_tocfunction(L, -1))) {
        lua_pop(L, 1);
        replace_randomseed(L, seed_in_script);
        standard_set(L, field);
    }
    lua_settop(L, top);
}
