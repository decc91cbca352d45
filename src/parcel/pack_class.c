/* Which tables keep their identity (see classes.h). Data must not, since every result is a copy:
 *
 * - a class has a metamethod;
 * - a tag is a metatable with none, which holds nothing but scalars. An upvalue that is empty, or
 *   has only keys like __name, is taken for one if it comes back as a metatable;
 * - a sentinel is an empty table that was made to be compared. Its metatable only names or locks
 * it; or a function holds it by name, and its metatable says nothing of any contents. */
#include "base/text.h"
#include "parcel/packer.h"

enum {
    SMALL_TABLE = 64,
    MOST_WASTED =
        1000000 /* parts looked at for classes that had changed; then the rest are copied */
};

struct shape {
    size_t fields, special_fields;
    bool has_metamethod, has_objects;
    bool has_name_or_lock, has_other_special;
    bool describes_contents; /* as __index, __mode or dkjson's __jsontype do */
};

static void note_special_field(lua_State *L, struct shape *shape)
{
    static const char *const names_and_locks[] = {"__name", "__tostring", "__metatable",
                                                  "__newindex", NULL};
    const char *key = lua_tostring(L, -2);
    shape->special_fields++;
    shape->has_metamethod |= is_metamethod(L);
    if (is_among(key, names_and_locks)) {
        shape->has_name_or_lock = true;
    } else if (strcmp(key, "__index") != 0 || !lua_isfunction(L, -1)) {
        shape->has_other_special = true;
        shape->describes_contents |= !lua_isfunction(L, -1);
    } else {
        shape->describes_contents = true; /* unless it is part of a lock, and raises */
    }
}

static struct shape shape_of(lua_State *L, int table)
{
    struct shape shape = {0};
    int top = lua_gettop(L);
    shape.has_objects = lua_getmetatable(L, table);
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
        if (lua_type(L, -2) == LUA_TSTRING && strncmp(lua_tostring(L, -2), "__", 2) == 0) {
            note_special_field(L, &shape);
        }
        shape.has_objects |= lua_type(L, -1) >= LUA_TTABLE || lua_type(L, -2) >= LUA_TTABLE;
        if (++shape.fields == SMALL_TABLE) {
            shape.has_objects = shape.describes_contents = shape.has_other_special = true;
            break;
        }
    }
    lua_settop(L, top);
    return shape;
}

static bool is_sentinel(lua_State *L, int table, bool is_held_by_name)
{
    int metatable = lua_gettop(L) + 1;
    bool found = lua_getmetatable(L, table) && (lua_pushnil(L), !lua_next(L, table));
    if (found) {
        struct shape shape = shape_of(L, metatable);
        bool is_locked = luaL_getmetafield(L, table, "__newindex") != LUA_TNIL;
        found = (shape.has_name_or_lock && !shape.has_other_special &&
                 (is_locked || !shape.describes_contents)) ||
                (is_held_by_name && !shape.describes_contents);
    }
    lua_settop(L, metatable - 1);
    return found;
}

/* IS_CLASS, IS_TAG or 0, for a table with no metamethod. */
static unsigned kind_of(lua_State *L, int table, enum position position)
{
    if (position != AS_VALUE) {
        struct shape shape = shape_of(L, table);
        if (!shape.has_objects &&
            (position == AS_METATABLE || shape.special_fields == shape.fields)) {
            return position == AS_METATABLE ? IS_CLASS : IS_TAG;
        }
    }
    return is_sentinel(L, table, position == AS_UPVALUE) ? IS_CLASS : 0;
}

/* The packer's `classes` is a list, and also maps each of its items to its flags. Pops the object.
 */
static void list_for_marking(struct packer *packer, unsigned flags)
{
    lua_State *L = packer->L;
    ensure_table(L, packer->classes, 8, 8);
    lua_pushvalue(L, -1);
    if (lua_rawget(L, packer->classes) == LUA_TNIL) {
        lua_pushvalue(L, -2);
        lua_rawseti(L, packer->classes, ++packer->class_count);
    }
    lua_pushinteger(L, lua_tointeger(L, -1) | flags);
    lua_remove(L, -2);
    lua_rawset(L, packer->classes);
}

void pack_note_class(struct packer *packer, int table, enum position position, bool has_metamethod)
{
    unsigned flags = has_metamethod ? IS_CLASS : kind_of(packer->L, table, position);
    if (flags && !packer->walk.sending->from_sandbox) {
        lua_pushvalue(packer->L, table);
        list_for_marking(packer, flags);
    }
}

/* ---- Which objects the reader has already ---- */

static struct seen_entry *original_entry(struct packer *packer, const void *address)
{
    struct seen_entry *entry = seen_at(&packer->originals, address);
    if (!entry) {
        error_raise_memory(packer->L);
    }
    return entry;
}

static bool has_mark(const struct seen *seen, const void *address)
{
    return seen->slots && seen_probe(seen, address)->mark != MARK_NEW;
}

static uint64_t integer_in(lua_State *L, int table, int object)
{
    lua_pushvalue(L, object);
    lua_rawget(L, table);
    uint64_t integer = (uint64_t)lua_tointeger(L, -1);
    lua_pop(L, 1);
    return integer;
}

/* What a survey meets goes on the packer's `surveyed`, which is also its backlog. */
static void survey_part(lua_State *L, void *data)
{
    struct packer *packer = data;
    struct seen_entry *entry = original_entry(packer, lua_topointer(L, -1));
    if (entry->mark != MARK_NEW) {
        lua_pop(L, 1);
        return;
    }
    entry->mark = MARK_OPAQUE;
    lua_rawseti(L, packer->surveyed, ++packer->surveyed_count);
}

/* A digest of 0 stands for an object that is not looked into. Nor are the classes in a map's items,
 * which go as the function has them. */
static bool is_as_it_arrived(struct packer *packer, int object)
{
    lua_State *L = packer->L;
    enum route route = packer->walk.sending->route;
    if (route == TO_ITSELF) {
        if (parts_are_its_own(L, object, packer->names)) {
            parts_visit(L, object, survey_part, packer);
        }
        return true;
    }
    lua_pushvalue(L, object);
    bool is_known = lua_rawget(L, packer->digests) != LUA_TNIL;
    uint64_t digest = (uint64_t)lua_tointeger(L, -1);
    lua_pop(L, 1);
    return is_known &&
           (digest == 0 ||
            (route == AS_MAP_ITEM && integer_in(L, packer->identities, object) & IS_CLASS) ||
            digest == parts_visit(L, object, survey_part, packer));
}

/* A function that is copied, and shares an upvalue with an original, must share the original's. The
 * globals are the same either way. Most results have no function, so this waits for the first. */
static void claim_upvalues(struct packer *packer)
{
    lua_State *L = packer->L;
    int part = lua_gettop(L) + 1;
    for (; packer->claimed_count < packer->surveyed_count; lua_pop(L, 1)) {
        uint64_t place_in_list = (uint64_t)++packer->claimed_count;
        bool is_original =
            lua_rawgeti(L, packer->surveyed, packer->claimed_count) == LUA_TFUNCTION &&
            parts_are_its_own(L, part, packer->names) &&
            (!packer->identities || integer_in(L, packer->identities, part));
        for (int i = 1; is_original && lua_getupvalue(L, part, i); i++, lua_pop(L, 1)) {
            const void *cell = lua_upvalueid(L, part, i);
            if (lua_topointer(L, -1) != packer->globals && !has_mark(&packer->originals, cell)) {
                struct seen_entry *entry = original_entry(packer, cell);
                entry->mark = MARK_OPAQUE;
                entry->place = (place_in_list << 8 | (uint64_t)i) & (UINT64_MAX >> 3);
                packer->must_walk_again |= has_mark(&packer->seen, cell);
            }
        }
    }
}

/* If nothing that the object reaches has changed, all of that goes as the original from now on. */
static bool survey(struct packer *packer, int object)
{
    lua_State *L = packer->L;
    lua_Integer first = packer->surveyed_count + 1;
    int part = lua_gettop(L) + 1;
    bool is_unchanged = true;
    bool has_copied_a_part = false;
    error_need_stack(L, LUA_MINSTACK);
    ensure_table(L, packer->surveyed, 32, 0);
    lua_pushvalue(L, object);
    survey_part(L, packer);
    for (lua_Integer i = first; i <= packer->surveyed_count && is_unchanged; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, packer->surveyed, i);
        is_unchanged = is_as_it_arrived(packer, part);
        has_copied_a_part |= seen_probe(&packer->seen, lua_topointer(L, part))->mark >= MARK_COPIED;
    }
    for (; !is_unchanged && packer->surveyed_count >= first; lua_pop(L, 1)) {
        lua_rawgeti(L, packer->surveyed, packer->surveyed_count--);
        original_entry(packer, lua_topointer(L, part))->mark = MARK_NEW;
        packer->wasted_surveys++;
    }
    packer->must_walk_again |= is_unchanged && has_copied_a_part;
    if (packer->has_copied_upvalues) {
        claim_upvalues(packer);
    }
    return is_unchanged;
}

/* What the object arrived as, if it may go as that. */
static identity original_identity(struct packer *packer, int object, enum position position)
{
    lua_State *L = packer->L;
    enum route route = packer->walk.sending->route;
    identity known = packer->identities ? integer_in(L, packer->identities, object) : 0;
    if (!known && route != TO_ITSELF) {
        return 0;
    }
    if (!has_mark(&packer->originals, lua_topointer(L, object))) {
        bool stands_alone =
            route == TO_ITSELF
                ? lua_istable(L, object) &&
                      (shape_of(L, object).has_metamethod ||
                       kind_of(L, object, position == AS_METATABLE ? position : AS_UPVALUE) ==
                           IS_CLASS)
                : route == AS_MAP_ITEM || known & IS_CLASS ||
                      (known & IS_TAG && position == AS_METATABLE);
        if (!stands_alone || packer->wasted_surveys > MOST_WASTED || !survey(packer, object)) {
            return 0;
        }
    }
    return known ? known : class_identity(L, object);
}

identity pack_known_as(struct packer *packer, int object, enum position position, bool *is_sure)
{
    enum route route = packer->walk.sending->route;
    if (route == TO_TASK || route == AS_MAP_FUNCTION) {
        return 0;
    }
    identity known = original_identity(packer, object, position);
    *is_sure = route == AS_MAP_ITEM ||
               (known && route == AS_MAP_RESULT && class_is_of_the_map(packer->L, object, known));
    return known;
}

int pack_push_owner_of_upvalue(struct packer *packer, const void *cell)
{
    packer->has_copied_upvalues = true;
    claim_upvalues(packer);
    if (!has_mark(&packer->originals, cell)) {
        return 0;
    }
    uint64_t owner = seen_probe(&packer->originals, cell)->place;
    lua_rawgeti(packer->L, packer->surveyed, (lua_Integer)(owner >> 8));
    return (int)(owner & 0xFF);
}

/* ---- Marks ---- */

static bool was_copied(struct packer *packer, const void *address)
{
    const struct seen_entry *entry = seen_probe(&packer->seen, address);
    return entry->mark == MARK_COPIED && tag_has_body(packer->out.data[entry->place] & TAG_MASK);
}

static void list_part(lua_State *L, void *data)
{
    if (was_copied(data, lua_topointer(L, -1))) {
        list_for_marking(data, 0);
    } else {
        lua_pop(L, 1);
    }
}

static void put_mark(struct packer *packer, int object)
{
    lua_State *L = packer->L;
    bool is_of_map = packer->walk.sending->route == AS_MAP_FUNCTION;
    /* What this state has only received keeps its number, unless a map needs one of our own. */
    identity mark = is_of_map ? 0 : original_identity(packer, object, AS_METATABLE);
    mark = (mark ? mark & ~(identity)IS_OF_MAP : class_identity(L, object)) |
           integer_in(L, packer->classes, object) | (is_of_map ? IS_OF_MAP : 0);
    if (is_of_map) {
        lua_pushvalue(L, object);
        lua_pushinteger(L, (lua_Integer)mark);
        lua_rawset(L, packer->identities);
        parts_take_digests(L, object, packer->digests);
    }
    uint64_t offset = seen_probe(&packer->seen, lua_topointer(L, object))->place;
    pack_add_flags(packer, (size_t)offset, FLAG_SHARED);
    put_tagged(&packer->out, TAG_MARK, (uint64_t[]){offset, mark}, 2 * sizeof(uint64_t));
}

void pack_marks(struct packer *packer)
{
    lua_State *L = packer->L;
    int object = lua_gettop(L) + 1;
    if (packer->out.failed) {
        error_raise_memory(L);
    }
    for (lua_Integer i = 1; i <= packer->class_count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, packer->classes, i);
        if (was_copied(packer, lua_topointer(L, object))) {
            parts_visit(L, object, list_part, packer);
            put_mark(packer, object);
        }
    }
}
