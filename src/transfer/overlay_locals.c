/* Makes a kept state forget its copies of locals, so that each task gets them as they were sent. */
#include "transfer/overlay.h"

#include "transfer/layout.h"

/* True if the state has a copy for the record, and only locals have ever reached it: a description
 * that does not reach the globals cannot tell that one of them holds it too. Then the copy is on
 * top of the stack. The caller resets the top. */
static bool push_local_copy(struct overlay *overlay, const struct record *record)
{
    lua_State *L = overlay->L;
    int object = lua_gettop(L) + 1;
    if (record->flags & IN_WORLD || overlay_push_known(overlay, record->number) == LUA_TNIL) {
        return false;
    }
    const struct record *copied = record_of_copy(L, object);
    if (copied && copied->flags & IN_WORLD) {
        state_table_push(L, ONCE_IN_WORLD);
        lua_pushboolean(L, true);
        raw_store(L, object + 1, object);
    }
    bool is_local = state_table_get(L, ONCE_IN_WORLD, object) == LUA_TNIL;
    lua_settop(L, object);
    return is_local;
}

static bool has_spoiled_local(struct overlay *overlay, const struct description *layer)
{
    lua_State *L = overlay->L;
    int object = lua_gettop(L) + 1;
    bool has_any = false;
    for (; layer && !has_any; layer = layer->parent) {
        for (const struct record *record = layer->records;
             !has_any && record < layer->records + layer->count;
             record++, lua_settop(L, object - 1)) {
            has_any = push_local_copy(overlay, record) &&
                      (record->kind == RECORD_REBUILT ||
                       (record_can_change(record) && !copy_is_unchanged(L, object)));
        }
    }
    return has_any;
}

/* With the cells that they hold, or a new function would be joined to those. */
static void forget_locals_of(struct overlay *overlay, const struct description *layer)
{
    lua_State *L = overlay->L;
    int object = lua_gettop(L) + 1;
    for (; layer; layer = layer->parent) {
        for (const struct record *record = layer->records; record < layer->records + layer->count;
             record++, lua_settop(L, object - 1)) {
            if (!push_local_copy(overlay, record) ||
                raw_lookup(L, overlay->numbers, object) == LUA_TNUMBER) {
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
}

bool overlay_forget_locals(lua_State *L, const struct description *next)
{
    if (!next) {
        return false;
    }
    struct overlay overlay;
    int top = overlay_open(L, &overlay, NULL, 0);
    bool is_due = overlay.description != next || has_spoiled_local(&overlay, next);
    if (is_due) {
        forget_locals_of(&overlay, overlay.description != next ? overlay.description : NULL);
        forget_locals_of(&overlay, next);
        lua_pushnil(L);
        state_slot_set(L, ANCHORS);
    }
    lua_settop(L, top);
    return is_due;
}
