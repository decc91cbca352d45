/* Which objects may go by their numbers, since nothing that they reach has changed since they were
 * described: a task's copies on their way back, and a map's items. */
#include "transfer/layout.h"
#include "transfer/module_index.h"
#include "transfer/output_file.h"
#include "transfer/packer.h"
#include "transfer/parts.h"
#include "transfer/standard.h"

/* The marks of `packer->surveyed`. While an object is in question, its place is its parent's. */
#define UNCHANGED MARK_OPAQUE
#define IN_QUESTION MARK_DEFERRED
#define CHANGED MARK_REBUILDING

struct survey {
    struct packer *packer;
    bool is_of_base; /* the objects are the sender's, as in its describer's base */
    int list;
    lua_Integer length, present;
};

static struct seen_entry *surveyed(struct survey *survey, int object)
{
    struct seen_entry *entry =
        seen_at(&survey->packer->surveyed, lua_topointer(survey->packer->L, object));
    if (!entry) {
        error_raise_memory(survey->packer->L);
    }
    return entry;
}

/* Pops a value. False if it is known to have changed. */
static bool add_part(void *data, int part)
{
    (void)part;
    struct survey *survey = data;
    lua_State *L = survey->packer->L;
    bool has_parts = lua_istable(L, -1) || (lua_isfunction(L, -1) && !lua_iscfunction(L, -1));
    struct seen_entry *entry = has_parts ? surveyed(survey, lua_gettop(L)) : NULL;
    if (!entry || entry->mark != MARK_NEW) {
        lua_pop(L, 1);
        return !entry || entry->mark != CHANGED;
    }
    entry->mark = IN_QUESTION;
    entry->place = (uint64_t)survey->present & (UINT64_MAX >> 3);
    lua_rawseti(L, survey->list, ++survey->length);
    return true;
}

/* A module's code stays what it is, whatever it has noted meanwhile. So does a class for an item,
 * which must have the one that the map's function has. */
static bool is_final(const struct record *record, bool is_of_base)
{
    bool is_code = record->kind == RECORD_FUNCTION || record->flags & (IS_CLASS | IS_MODULE);
    return !record_can_change(record) || record->kind == RECORD_ENVIRONMENT ||
           (is_code && (is_of_base || record->flags & IS_NAMED || record->home));
}

static bool check_object(struct survey *survey, int object)
{
    lua_State *L = survey->packer->L;
    struct describer *describer = &survey->packer->describer;
    const struct record *copied_from = record_of_copy(L, object);
    const struct record *record =
        survey->is_of_base ? description_find(describer->base, describer_find(describer, object))
                           : copied_from;
    if (standard_number_of(L, object)) {
        return true;
    }
    if (!record) {
        return module_index_push_name(L, object) || error_is_metatable(L, object);
    }
    if (is_final(record, survey->is_of_base)) {
        return true;
    }
    bool is_same = record == copied_from ? copy_is_unchanged(L, object)
                                         : record->digest == digest_of(lua_topointer(L, object));
    return is_same && visit_parts(L, object, add_part, survey);
}

bool pack_is_unchanged(struct packer *packer, int object, bool is_of_base)
{
    lua_State *L = packer->L;
    int top = lua_gettop(L);
    error_need_stack(L, LUA_MINSTACK);
    ensure_table(L, packer->survey_list, 8, 0);
    struct survey survey = {packer, is_of_base, packer->survey_list};
    lua_pushvalue(L, object);
    bool is_unchanged = add_part(&survey, PART_VALUE);
    for (; is_unchanged && survey.present < survey.length; lua_settop(L, top)) {
        lua_rawgeti(L, survey.list, ++survey.present);
        is_unchanged = check_object(&survey, top + 1);
    }
    for (lua_Integer i = survey.length; i > 0; i--, lua_pop(L, 1)) {
        lua_rawgeti(L, survey.list, i);
        struct seen_entry *entry = surveyed(&survey, top + 1);
        bool leads_to_change = !is_unchanged && i == survey.present;
        survey.present = leads_to_change ? (lua_Integer)entry->place : survey.present;
        /* What has gone as a copy must now go with the original, and so must a cell that it has. */
        packer->describer.has_collided |=
            is_unchanged && !is_of_base &&
            (packer->has_copied_a_cell || seen_mark(&packer->seen, entry->address) >= MARK_COPIED);
        entry->mark = is_unchanged ? UNCHANGED : leads_to_change ? CHANGED : MARK_NEW;
    }
    return is_unchanged;
}

/* Whatever an original reaches goes as the original with it. */
static bool is_a_part(const struct packer *packer, int object)
{
    return seen_mark(&packer->surveyed, lua_topointer(packer->L, object)) == UNCHANGED;
}

/* A module's plain data is a constant in a result, and in a message is only data. */
bool pack_as_original(struct packer *packer, int object, enum position position)
{
    lua_State *L = packer->L;
    const struct record *record = record_of_copy(L, object);
    enum route route = packer->walk.sending->route;
    bool is_plain = lua_istable(L, object) && !(record->flags & (IS_CLASS | IS_MODULE)) &&
                    !(lua_getmetatable(L, object) && (lua_pop(L, 1), true));
    bool keeps_identity =
        position == AS_METATABLE || position == AS_INDEX || record->kind >= RECORD_PATTERN ||
        record->kind == RECORD_C_FUNCTION || record->flags & IS_CLASS ||
        is_a_part(packer, object) ||
        (record->flags & IN_MODULE && (!is_plain || route == AS_RESULT || route == AS_MAP_RESULT));
    bool is_file = record->kind == RECORD_HANDLE && route != TO_ANYONE &&
                   handle_test(L, object, output_file_type.name);
    if (!(keeps_identity || is_file) || (record->kind == RECORD_HANDLE && !is_file) ||
        !pack_is_unchanged(packer, object, false)) {
        return false;
    }
    /* A message must not hold the description that holds its own channel or store. */
    if (route == TO_ANYONE && record->owner->has_handles) {
        return pack_described(packer, object, position);
    }
    place(packer, entry_for(packer, lua_topointer(L, object)), MARK_OPAQUE);
    const struct description *layer = packer->walk.sending->of_map;
    while (layer && layer != record->owner) {
        layer = layer->parent;
    }
    if (layer) {
        put_numbered(&packer->out, record->number);
        return true;
    }
    if (packer->last_described != record->owner) {
        packer->last_attachment =
            attachments_add(L, &packer->attachments, &description_type, (void *)record->owner);
        packer->last_described = record->owner;
    }
    put_tagged(&packer->out, TAG_DESCRIBED, &record->number, sizeof record->number);
    buffer_append(&packer->out, &packer->last_attachment, sizeof packer->last_attachment);
    return true;
}

/* Most results have no function, so the copies' cells are listed only for the first of a walk. */
int pack_push_original_with_cell(struct packer *packer, const void *cell)
{
    lua_State *L = packer->L;
    int top = lua_gettop(L);
    if (lua_isnil(L, packer->cells_of_copies) && state_slot_push(L, DIGESTS) == LUA_TTABLE) {
        ensure_table(L, packer->cells_of_copies, 0, 0);
        for (lua_pushnil(L); lua_next(L, top + 1); lua_pop(L, 1)) {
            const struct record *record = lua_isfunction(L, -2) ? record_of_copy(L, top + 2) : NULL;
            for (int i = 1; record && lua_upvalueid(L, top + 2, i); i++) {
                if (is_a_part(packer, top + 2) ||
                    lua_rawgetp(L, packer->cells_of_copies, lua_upvalueid(L, top + 2, i)) ==
                        LUA_TNIL ||
                    record->flags & IN_MODULE) {
                    lua_pushvalue(L, top + 2);
                    lua_rawsetp(L, packer->cells_of_copies, lua_upvalueid(L, top + 2, i));
                }
                lua_settop(L, top + 3);
            }
        }
    }
    lua_settop(L, top);
    if (lua_istable(L, packer->cells_of_copies) &&
        lua_rawgetp(L, packer->cells_of_copies, cell) == LUA_TFUNCTION &&
        (is_a_part(packer, top + 1) || record_of_copy(L, top + 1)->flags & IN_MODULE) &&
        copy_is_unchanged(L, top + 1) && pack_is_unchanged(packer, top + 1, false)) {
        int number = 1;
        while (lua_upvalueid(L, top + 1, number) != cell) {
            number++;
        }
        return number;
    }
    packer->has_copied_a_cell |= lua_gettop(L) > top && lua_isfunction(L, -1);
    lua_settop(L, top);
    return 0;
}
