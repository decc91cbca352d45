/* Builds a frozen graph, breadth first. */
#include "shared/frozen.h"

#include "os/external.h"
#include "transfer/error.h"
#include "transfer/locate.h"

#include <stdlib.h>

enum { FIRST_BLOCK = 512, LARGEST_BLOCK = 1 << 20, ROOT = 1, BACKLOG = 3 };

struct frozen_block {
    struct frozen_block *next;
    _Alignas(max_align_t) char bytes[];
};

struct freezer {
    lua_State *L;
    struct frozen *frozen;
    char *next;
    size_t room;
    lua_Integer tables;
    bool is_list_of_all;
    struct seen seen;
};

void frozen_release(struct frozen *frozen)
{
    if (!refcount_drop(&frozen->references)) {
        return;
    }
    while (frozen->blocks) {
        struct frozen_block *block = frozen->blocks;
        frozen->blocks = block->next;
        free(block);
    }
    external_add(-(ptrdiff_t)frozen->size);
    buffer_free(&frozen->tables);
    free(frozen);
}

static char *add_block(struct freezer *freezer, size_t size)
{
    struct frozen_block *block = calloc(1, sizeof *block + size);
    if (!block) {
        error_raise_memory(freezer->L);
    }
    block->next = freezer->frozen->blocks;
    freezer->frozen->blocks = block;
    freezer->frozen->size += size;
    external_add((ptrdiff_t)size);
    return block->bytes;
}

/* Zeroed. */
static void *carve(struct freezer *freezer, size_t size)
{
    size = (size + 7) & ~(size_t)7;
    if (size > freezer->room) {
        size_t total = freezer->frozen->size;
        size_t usual = FIRST_BLOCK + (total < LARGEST_BLOCK ? total : LARGEST_BLOCK);
        if (size > usual / 8) {
            return add_block(freezer, size);
        }
        freezer->next = add_block(freezer, usual);
        freezer->room = usual;
    }
    freezer->room -= size;
    freezer->next += size;
    return freezer->next - size;
}

static _Noreturn void refuse(struct freezer *freezer, int index, const char *what)
{
    static const struct sending sharing = {.role = "the table", .destination = "shared"};
    struct walk walk = {.sending = &sharing, .seen = &freezer->seen, .first = ROOT, .count = 1};
    refuse_value(freezer->L, &walk, index, what,
                 !what ? ": share takes only plain data; leave it out of the shared table"
                 : strstr(what, "key")
                     ? ": share takes only plain data; use a string or a number as the key"
                     : ": share takes only plain data; share a copy without the metatable");
}

static struct seen_entry *entry_for(struct freezer *freezer, int index)
{
    struct seen_entry *entry = seen_at(&freezer->seen, lua_topointer(freezer->L, index));
    if (!entry) {
        error_raise_memory(freezer->L);
    }
    return entry;
}

static void *frozen_at(const struct seen_entry *entry)
{
    return (void *)(uintptr_t)entry->place; // NOLINT(performance-no-int-to-ptr)
}

static void note(struct seen_entry *entry, enum mark mark, const void *frozen)
{
    entry->mark = mark & 7U;
    entry->place = (uintptr_t)frozen & (UINT64_MAX >> 3);
}

static struct frozen_table *make_room_for(struct freezer *freezer, int index)
{
    lua_State *L = freezer->L;
    uint32_t length = 0;
    size_t others = 0;
    for (; lua_rawgeti(L, index, length + 1) != LUA_TNIL; length++) {
        lua_pop(L, 1);
    }
    for (; lua_next(L, index); others++) {
        lua_pop(L, 1);
    }
    others -= length;
    size_t slots = others + others / 2;
    struct frozen_table *table =
        carve(freezer, sizeof *table + (length + 2 * slots) * sizeof(union cell));
    table->owner = freezer->frozen;
    table->length = length;
    table->slots = (uint32_t)slots;
    table->number = (size_t)freezer->tables;
    buffer_append(&freezer->frozen->tables, &table, sizeof(void *));
    if (freezer->frozen->tables.failed) {
        error_raise_memory(L);
    }
    return table;
}

static const struct frozen_table *freeze_table(struct freezer *freezer, int index)
{
    lua_State *L = freezer->L;
    struct seen_entry *entry = entry_for(freezer, index);
    if (entry->mark == MARK_NEW) {
        if (lua_getmetatable(L, index)) {
            refuse(freezer, index, "a table with a metatable");
        }
        note(entry, MARK_COPIED, make_room_for(freezer, index));
        lua_pushvalue(L, index);
        lua_rawseti(L, BACKLOG, ++freezer->tables);
    }
    return frozen_at(entry);
}

static const struct frozen_text *freeze_text(struct freezer *freezer, int index)
{
    struct seen_entry *entry = entry_for(freezer, index);
    if (entry->mark == MARK_NEW) {
        size_t size;
        const char *bytes = lua_tolstring(freezer->L, index, &size);
        struct frozen_text *text = carve(freezer, sizeof *text + size);
        text->size = size;
        memcpy(text->bytes, bytes, size);
        note(entry, MARK_OPAQUE, text);
    }
    return frozen_at(entry);
}

static union cell freeze_value(struct freezer *freezer, int index)
{
    int type = lua_type(freezer->L, index);
    union cell cell = cell_of(freezer->L, index, type);
    if (cell.type == CELL_TEXT) {
        cell.text = freeze_text(freezer, index);
    } else if (type == LUA_TTABLE) {
        cell.type = CELL_TABLE;
        cell.table = freeze_table(freezer, index);
    } else if (cell.type == CELL_NIL) {
        refuse(freezer, index, NULL);
    }
    return cell;
}

/* No Lua code runs during a freeze, so the table still has the size that was counted. */
static void fill(struct freezer *freezer, int index)
{
    lua_State *L = freezer->L;
    struct frozen_table *table = frozen_at(entry_for(freezer, index));
    union cell *pairs = table->cells + table->length;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
        union cell key = cell_of(L, index + 1, lua_type(L, index + 1));
        if (key.type == CELL_INTEGER && key.integer >= 1 && key.integer <= table->length) {
            table->cells[key.integer - 1] = freeze_value(freezer, index + 2);
            continue;
        }
        if (lua_istable(L, index + 1)) {
            refuse(freezer, index + 1, "a table used as a key");
        }
        size_t slot = frozen_first_slot(table, &key);
        while (pairs[2 * slot].type != CELL_NIL) {
            slot = slot + 1 == table->slots ? 0 : slot + 1;
        }
        pairs[2 * slot] = freeze_value(freezer, index + 1);
        pairs[2 * slot + 1] = freeze_value(freezer, index + 2);
    }
}

static int freeze_all(lua_State *L)
{
    struct freezer *freezer = lua_touserdata(L, 2);
    lua_newtable(L);
    if (!freezer->is_list_of_all) {
        freeze_table(freezer, ROOT);
    }
    for (lua_Integer i = 1; freezer->is_list_of_all && (i == 1 || i <= luaL_len(L, ROOT)); i++) {
        lua_rawgeti(L, ROOT, i);
        luaL_checktype(L, BACKLOG + 1, LUA_TTABLE);
        freeze_table(freezer, BACKLOG + 1);
        lua_settop(L, BACKLOG);
    }
    for (lua_Integer done = 0; done < freezer->tables; done++) {
        lua_rawgeti(L, BACKLOG, done + 1);
        fill(freezer, BACKLOG + 1);
        lua_pop(L, 1);
    }
    return 0;
}

const struct frozen_table *frozen_create(lua_State *L, bool is_list_of_all)
{
    struct freezer freezer = {
        .L = L, .is_list_of_all = is_list_of_all, .frozen = calloc(1, sizeof(struct frozen))};
    if (!freezer.frozen) {
        error_raise_memory(L);
    }
    atomic_init(&freezer.frozen->references, 1);
    lua_pushcfunction(L, freeze_all);
    lua_pushvalue(L, 1);
    lua_pushlightuserdata(L, &freezer);
    int status = lua_pcall(L, 2, 0, 0);
    seen_free(&freezer.seen);
    if (status != LUA_OK) {
        frozen_release(freezer.frozen);
        error_throw(L);
    }
    return frozen_table_at(freezer.frozen, 0);
}
