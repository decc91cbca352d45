/* Makes a kept state forget its copies of locals, so that each task gets them as they were sent. */
#include "transfer/overlay.h"

#include "transfer/layout.h"

/* `due` is a list of records, and also the set of those that it has had. */
static void add_local_parts(const struct overlay *overlay, const struct record *record, int due)
{
    lua_State *L = overlay->L;
    for (struct slots slots = slots_of(record); slots_next(&slots);) {
        const struct token *tokens[] = {&slots.key, &slots.value};
        for (int i = 0; i < 2; i++, lua_settop(L, due)) {
            const struct record *part = overlay_record_for(overlay, tokens[i]);
            if (part && !(part->flags & IN_WORLD) && lua_rawgetp(L, due, part) == LUA_TNIL) {
                lua_pushboolean(L, true);
                lua_rawsetp(L, due, part);
                lua_pushlightuserdata(L, (void *)part);
                lua_rawseti(L, due, (lua_Integer)lua_rawlen(L, due) + 1);
            }
        }
    }
}

/* A layer cannot change the flags of those below, when the script has put a local in a global. */
static void note_locals_put_in_world(const struct overlay *overlay)
{
    lua_State *L = overlay->L;
    int due = lua_gettop(L) + 1;
    lua_pushnil(L);
    for (const struct description *layer = overlay->description; layer && layer->parent;
         layer = layer->parent) {
        for (const struct record *record = layer->records; record < layer->records + layer->count;
             record++) {
            if (record->flags & HOLDS_A_LOCAL) {
                overlay_ensure_list(L, due);
                add_local_parts(overlay, record, due);
            }
        }
    }
    for (lua_Integer i = 1; lua_istable(L, due) && lua_rawgeti(L, due, i) != LUA_TNIL; i++) {
        const struct record *record = lua_touserdata(L, -1);
        if (overlay_push_known(overlay, record->number) != LUA_TNIL) {
            state_table_add(L, ONCE_IN_WORLD, due + 2);
        }
        lua_settop(L, due);
        add_local_parts(overlay, record, due);
    }
    lua_settop(L, due - 1);
}

/* Of the copy on top of the stack. A description that does not reach the globals cannot tell that
 * one of them holds it too. */
static bool was_always_local(lua_State *L)
{
    int object = lua_gettop(L);
    const struct record *copied = record_of_copy(L, object);
    if (copied && copied->flags & IN_WORLD) {
        state_table_add(L, ONCE_IN_WORLD, object);
    }
    bool is_local = state_table_get(L, ONCE_IN_WORLD, object) == LUA_TNIL;
    lua_pop(L, 1);
    return is_local;
}

struct locals {
    const struct description *layer;
    size_t next;
};

/* Pushes the next copy that only locals have ever reached, and gives its record; or else NULL. */
static const struct record *push_next_local(const struct overlay *overlay, struct locals *locals)
{
    for (; locals->layer; *locals = (struct locals){locals->layer->parent}) {
        while (locals->next < locals->layer->count) {
            const struct record *record = &locals->layer->records[locals->next++];
            if (record->flags & IN_WORLD) {
                continue;
            }
            if (overlay_push_known(overlay, record->number) != LUA_TNIL &&
                was_always_local(overlay->L)) {
                return record;
            }
            lua_pop(overlay->L, 1);
        }
    }
    return NULL;
}

static bool has_spoiled_local(struct overlay *overlay, struct locals locals)
{
    lua_State *L = overlay->L;
    bool has_any = false;
    for (const struct record *record; !has_any && (record = push_next_local(overlay, &locals));
         lua_pop(L, 1)) {
        has_any = record->kind == RECORD_REBUILT ||
                  (record_can_change(record) && !copy_is_unchanged(L, lua_gettop(L)));
    }
    return has_any;
}

/* With the cells that they hold, or a new function would be joined to those. */
static void forget_locals(struct overlay *overlay, struct locals locals)
{
    lua_State *L = overlay->L;
    int object = lua_gettop(L) + 1;
    for (const struct record *record; (record = push_next_local(overlay, &locals));
         lua_settop(L, object - 1)) {
        if (raw_lookup(L, overlay->numbers, object) == LUA_TNUMBER) {
            continue;
        }
        struct slots slots =
            slots_of(record->kind == RECORD_FUNCTION ? record_of_copy(L, object) : NULL);
        for (slots_take(&slots); slots_next(&slots); slots_take(&slots), lua_pop(L, 1)) {
            if (overlay_push_known(overlay, (uint64_t)slots.value.integer) &&
                lua_rawequal(L, -1, object)) {
                lua_pushnil(L);
                lua_rawseti(L, overlay->objects, slots.value.integer);
            }
        }
        lua_pushnil(L);
        lua_rawseti(L, overlay->objects, (lua_Integer)record->number);
    }
}

bool overlay_forget_locals(lua_State *L, const struct description *next)
{
    if (!next) {
        return false;
    }
    struct overlay overlay;
    int top = overlay_open(L, &overlay, NULL, 0);
    note_locals_put_in_world(&overlay);
    bool is_due = overlay.description != next || has_spoiled_local(&overlay, (struct locals){next});
    if (is_due) {
        forget_locals(&overlay,
                      (struct locals){overlay.description != next ? overlay.description : NULL});
        forget_locals(&overlay, (struct locals){next});
        lua_pushnil(L);
        state_slot_set(L, ANCHORS);
    }
    lua_settop(L, top);
    return is_due;
}
