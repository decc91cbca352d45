/* A proxy has no finalizer, which makes it cheap: its user value is the one handle that keeps the
 * whole graph alive. */
#include "shared/frozen.h"

#include "transfer/error.h"
#include "transfer/handle.h"

static void push_first_proxy(lua_State *L, void *table, bool borrows);

static void retain(void *table)
{
    refcount_add(&((struct frozen_table *)table)->owner->references);
}

static void release(void *table)
{
    frozen_release(((struct frozen_table *)table)->owner);
}

static const struct handle_type owner_type = {
    .name = "tidepool.shared_owner", .retain = retain, .release = release};
const struct handle_type shared_type = {.name = "tidepool.shared",
                                        .retain = retain,
                                        .release = release,
                                        .push_proxy = push_first_proxy,
                                        .crossing = CROSSES_AS_SHARED,
                                        .enters_sandbox = true};

static void push_bare_proxy(lua_State *L, const struct frozen_table *table,
                            const struct handle *owner)
{
    struct handle *proxy = lua_newuserdatauv(L, sizeof *proxy, 1);
    *proxy = (struct handle){&handle_marker, &shared_type, .part = (void *)table, .whole = owner};
}

/* A finalizer may find one whose owner's has run. */
static inline const struct frozen_table *table_at(lua_State *L, int index)
{
    const struct handle *proxy = handle_at(L, index);
    if (!proxy || proxy->type != &shared_type) {
        luaL_typeerror(L, 1, shared_type.name);
        __builtin_unreachable();
    }
    if (!handle_is_live(proxy->whole)) {
        luaL_error(L, "this shared table has been collected");
    }
    return proxy->part;
}

/* `proxy` is the stack index of a proxy into the same graph. */
static inline void push_cell(lua_State *L, const union cell *cell, int proxy)
{
    switch (cell->type) {
    case CELL_INTEGER:
        lua_pushinteger(L, cell->integer);
        break;
    case CELL_FLOAT:
        lua_pushnumber(L, cell->number);
        break;
    case CELL_BRIEF:
        lua_pushlstring(L, cell->brief.bytes, cell->brief.length);
        break;
    case CELL_TEXT:
        lua_pushlstring(L, cell->text->bytes, cell->text->size);
        break;
    case CELL_BOOLEAN:
        lua_pushboolean(L, cell->integer != 0);
        break;
    case CELL_POINTER:
        lua_pushlightuserdata(L, cell->pointer);
        break;
    default:
        __builtin_prefetch(cell->table);
        push_bare_proxy(L, cell->table, ((const struct handle *)lua_touserdata(L, proxy))->whole);
        lua_getmetatable(L, proxy);
        lua_setmetatable(L, -2);
        lua_getiuservalue(L, proxy, 1);
        lua_setiuservalue(L, -2, 1);
    }
}

static bool is_key(lua_State *L, const union cell *stored, const union cell *wanted)
{
    if (stored->words[0] != wanted->words[0]) {
        return false;
    }
    if (wanted->type != CELL_TEXT) {
        return stored->words[1] == wanted->words[1];
    }
    size_t size;
    const char *text = lua_tolstring(L, 2, &size);
    return stored->text->size == size && memcmp(stored->text->bytes, text, size) == 0;
}

static const union cell *find(lua_State *L, const struct frozen_table *table)
{
    int type = lua_type(L, 2);
    int is_integer = false;
    lua_Integer integer = type == LUA_TNUMBER ? lua_tointegerx(L, 2, &is_integer) : 0;
    if (is_integer && (lua_Unsigned)integer - 1 < table->length) {
        return &table->cells[integer - 1];
    }
    union cell key = {.words = {0, 0}};
    if (is_integer) {
        key.type = CELL_INTEGER;
        key.integer = integer;
    } else {
        key = cell_of(L, 2, type);
    }
    const union cell *pairs = table->cells + table->length;
    size_t slot = frozen_first_slot(table, &key);
    for (size_t left = table->slots; left > 0 && pairs[2 * slot].type != CELL_NIL; left--) {
        if (is_key(L, &pairs[2 * slot], &key)) {
            return &pairs[2 * slot + 1];
        }
        slot = slot + 1 == table->slots ? 0 : slot + 1;
    }
    return NULL;
}

static int proxy_index(lua_State *L)
{
    const union cell *cell = find(L, table_at(L, 1));
    if (!cell) {
        return 0;
    }
    push_cell(L, cell, 1);
    return 1;
}

static int proxy_assign(lua_State *L)
{
    return luaL_error(L,
                      "a shared table is read-only; tidepool.copy gives one that can be changed");
}

static int proxy_length(lua_State *L)
{
    const struct frozen_table *table = handle_check(L, 1, shared_type.name);
    lua_pushinteger(L, table->length);
    return 1;
}

/* Pushes the key at or after `*position`, advances, and returns the value; NULL at the end. */
static const union cell *push_next_key(lua_State *L, const struct frozen_table *table,
                                       size_t *position)
{
    if (*position < table->length) {
        lua_pushinteger(L, (lua_Integer)++ * position);
        return &table->cells[*position - 1];
    }
    while (*position < table->length + 2 * (size_t)table->slots) {
        const union cell *key = &table->cells[*position];
        *position += 2;
        if (key->type != CELL_NIL) {
            push_cell(L, key, 0);
            return key + 1;
        }
    }
    return NULL;
}

static int proxy_next(lua_State *L)
{
    size_t position = (size_t)lua_tointeger(L, lua_upvalueindex(2));
    const union cell *value = push_next_key(L, table_at(L, lua_upvalueindex(1)), &position);
    if (!value) {
        return 0;
    }
    push_cell(L, value, lua_upvalueindex(1));
    lua_pushinteger(L, (lua_Integer)position);
    lua_replace(L, lua_upvalueindex(2));
    return 2;
}

static int proxy_pairs(lua_State *L)
{
    handle_check(L, 1, shared_type.name);
    lua_settop(L, 1);
    lua_pushinteger(L, 0);
    lua_pushcclosure(L, proxy_next, 2);
    return 1;
}

/* Replaces the owner on top of the stack. */
static void proxy_from_owner(lua_State *L, const struct frozen_table *table)
{
    static const luaL_Reg metamethods[] = {{"__index", proxy_index},
                                           {"__newindex", proxy_assign},
                                           {"__len", proxy_length},
                                           {"__pairs", proxy_pairs},
                                           {NULL, NULL}};
    push_bare_proxy(L, table, lua_touserdata(L, -1));
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, shared_type.name) != LUA_TTABLE) {
        lua_pop(L, 1);
        lua_createtable(L, 0, 8);
        luaL_setfuncs(L, metamethods, 0);
        lua_pushstring(L, shared_type.name);
        lua_setfield(L, -2, "__name");
        handle_fill_metatable(L);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, shared_type.name);
    }
    lua_setmetatable(L, -2);
    lua_insert(L, -2);
    lua_setiuservalue(L, -2, 1);
}

static void push_first_proxy(lua_State *L, void *table, bool borrows)
{
    handle_push(L, &owner_type, table, borrows);
    proxy_from_owner(L, table);
}

bool shared_is(lua_State *L, int index)
{
    return handle_test(L, index, shared_type.name) != NULL;
}

int shared_share(lua_State *L)
{
    lua_settop(L, 1);
    if (shared_is(L, 1)) {
        return 1;
    }
    luaL_checktype(L, 1, LUA_TTABLE);
    struct handle *owner = handle_new(L, &owner_type);
    const struct frozen_table *table = handle_hold(L, owner, (void *)frozen_create(L, false));
    proxy_from_owner(L, table);
    return 1;
}

enum { COPIES = 2, BACKLOG };

/* Pushes the copy, which is filled in its turn if it is new. */
static void push_copy(lua_State *L, const struct frozen_table *table, lua_Integer *backlog)
{
    if (lua_rawgetp(L, COPIES, table) == LUA_TNIL) {
        lua_pop(L, 1);
        lua_createtable(L, (int)table->length, (int)(table->slots - table->slots / 3));
        lua_pushvalue(L, -1);
        lua_rawsetp(L, COPIES, table);
        lua_pushlightuserdata(L, (void *)table);
        lua_rawseti(L, BACKLOG, ++*backlog);
    }
}

/* Fills the copies that are still empty, and those that they lead to. */
static void fill_copies(lua_State *L, lua_Integer backlog)
{
    while (backlog > 0) {
        lua_rawgeti(L, BACKLOG, backlog--);
        const struct frozen_table *table = lua_touserdata(L, -1);
        lua_rawgetp(L, COPIES, table);
        size_t position = 0;
        for (const union cell *value; (value = push_next_key(L, table, &position));) {
            if (value->type == CELL_TABLE) {
                push_copy(L, value->table, &backlog);
            } else {
                push_cell(L, value, 1);
            }
            lua_rawset(L, -3);
        }
        lua_pop(L, 2);
    }
}

int shared_copy(lua_State *L)
{
    const struct frozen_table *table = handle_check(L, 1, shared_type.name);
    lua_Integer backlog = 0;
    lua_settop(L, 1);
    lua_newtable(L);
    lua_newtable(L);
    push_copy(L, table, &backlog);
    fill_copies(L, backlog);
    return 1;
}

int shared_copy_all(lua_State *L)
{
    const struct frozen *frozen = lua_touserdata(L, 1);
    lua_Integer backlog = 0;
    lua_settop(L, 1);
    lua_newtable(L);
    lua_newtable(L);
    lua_newtable(L);
    for (const struct frozen_table *table; (table = frozen_table_at(frozen, (uint64_t)backlog));) {
        push_copy(L, table, &backlog);
        lua_rawseti(L, -2, backlog);
    }
    fill_copies(L, backlog);
    return 1;
}
