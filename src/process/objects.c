/* The objects that cross a link, beside plain data. */
#include "process/objects.h"

#include "os/assertions.h"
#include "process/codec.h"
#include "shared/frozen.h"
#include "shared/moved.h"
#include "transfer/error.h"

#include <stdlib.h>

void objects_init(struct known_objects *objects)
{
    *objects = (struct known_objects){0};
    list_init(&objects->shared);
    list_init(&objects->others);
}

void objects_free(struct known_objects *objects)
{
    list_splice(&objects->others, &objects->shared);
    for (struct list *link; (link = list_pop(&objects->others));) {
        objects_remove(objects, CONTAINER_OF(link, struct known_object, link));
    }
    hash_table_free(&objects->by_number);
    hash_table_free(&objects->by_address);
}

struct known_object *objects_by_number(struct known_objects *objects, uint64_t number)
{
    struct key key = key_of(0, &number, sizeof number);
    struct hash_node *node = hash_table_find(&objects->by_number, &key);
    return node ? CONTAINER_OF(node, struct known_object, by_number) : NULL;
}

struct known_object *objects_by_address(struct known_objects *objects, const void *object)
{
    struct key key = key_of(0, &object, sizeof object);
    struct hash_node *node = hash_table_find(&objects->by_address, &key);
    return node ? CONTAINER_OF(node, struct known_object, by_address) : NULL;
}

static struct frozen *frozen_of(const struct known_object *known)
{
    bool is_shared = known->it.type->crossing == CROSSES_AS_SHARED;
    return is_shared ? ((const struct frozen_table *)known->it.object)->owner : NULL;
}

struct known_object *objects_add(struct known_objects *objects, uint64_t number,
                                 struct attachment it)
{
    ASSERT(!objects_by_number(objects, number));
    struct known_object *known = malloc(sizeof *known);
    if (!known) {
        return NULL;
    }
    *known = (struct known_object){.number = number, .it = it};
    known->by_number.key = key_of(0, &known->number, sizeof known->number);
    known->by_address.key = key_of(0, &known->it.object, sizeof known->it.object);
    hash_table_add(&objects->by_number, &known->by_number);
    hash_table_add(&objects->by_address, &known->by_address);
    list_append(frozen_of(known) ? &objects->shared : &objects->others, &known->link);
    it.type->retain(it.object);
    if (frozen_of(known)) {
        frozen_of(known)->exports++;
    }
    return known;
}

void objects_remove(struct known_objects *objects, struct known_object *known)
{
    hash_table_remove(&objects->by_number, &known->by_number);
    hash_table_remove(&objects->by_address, &known->by_address);
    list_remove(&known->link);
    if (frozen_of(known)) {
        ASSERT(frozen_of(known)->exports > 0);
        frozen_of(known)->exports--;
    }
    known->it.type->release(known->it.object);
    free(known);
}

bool objects_is_shared_in_use(const struct known_object *known)
{
    return frozen_of(known)->references > frozen_of(known)->exports;
}

/* ---- Refusals ---- */

static const char *const reasons[REFUSALS] = {
    [REFUSED_HANDLE] =
        "a pool, a future, an actor or a shared userdata cannot cross to another process: let the "
        "script use it, with `when` or a channel, or use a pool of threads",
    [REFUSED_POINTER] = "a light userdata cannot cross to another process: send what it points to, "
                        "or use a pool of threads",
    [REFUSED_GONE] =
        "a moved file or socket can be delivered only once, and this one is gone: " CURE_FOR_GONE,
    [REFUSED_IN_SANDBOX] =
        "a moved file or socket cannot enter a sandbox: read it in the script, and send the text",
    [REFUSED_NO_DESCRIPTOR] = "this array cannot cross to another process, since it was made when "
                              "descriptors were short, or is larger than a file may be: make fewer "
                              "arrays, or raise `ulimit -n` or `-f`",
    [REFUSED_FROM_SANDBOX] = "an array cannot leave a sandboxed worker process: leave it out, "
                             "since the script sees what was written to it anyway",
    [REFUSED_DESCRIPTION] = "a class or a module's value cannot go from a task to a sandboxed "
                            "worker process: send plain data",
    [REFUSED_OUTPUT] =
        "a file that tasks write to cannot enter a sandbox, or leave the worker process "
        "that opened it: send the text",
    [REFUSED_MANY_FILES] = "at most 250 arrays and moved files can cross to another process at "
                           "once: send them in several tasks"};

static void deliver(lua_State *L, void *reason)
{
    error_raise(L, OUTCOME_TRANSFER, "%s", *(const char **)reason);
}

static void keep(void *reason)
{
    (void)reason;
}

static const struct handle_type refusal_type = {"tidepool.refusal", .retain = keep, .release = keep,
                                                .deliver = deliver, .enters_sandbox = true};

struct attachment refusal_attachment(enum refusal refusal)
{
    return (struct attachment){&refusal_type, (void *)&reasons[refusal]};
}

enum refusal refusal_of(struct attachment attachment)
{
    return attachment.type == &refusal_type
               ? (enum refusal)((const char *const *)attachment.object - reasons)
               : REFUSED_NOTHING;
}

/* ---- Copies of shared tables ---- */

/* Both ways go through a Lua state of their own, so that there is one builder of frozen tables. */

static int pack_table(lua_State *L)
{
    struct parcel *parcel = lua_touserdata(L, 2);
    lua_pushcfunction(L, shared_copy_all);
    lua_pushvalue(L, 1);
    lua_call(L, 1, 1);
    parcel_pack(L, 1, &(struct sending){"table", "shared", .from_sandbox = true}, parcel);
    return 0;
}

static int freeze_parcel(lua_State *L)
{
    const struct frozen_table **table = lua_touserdata(L, 2);
    parcel_unpack(L, lua_touserdata(L, 1), 0);
    luaL_checktype(L, -1, LUA_TTABLE);
    lua_replace(L, 1);
    lua_settop(L, 1);
    *table = frozen_create(L, true);
    return 0;
}

static bool run(lua_CFunction function, const void *from, void *to)
{
    lua_State *L = luaL_newstate();
    if (!L) {
        return false;
    }
    lua_gc(L, LUA_GCSTOP);
    lua_pushcfunction(L, function);
    lua_pushlightuserdata(L, (void *)from);
    lua_pushlightuserdata(L, to);
    bool succeeded = lua_pcall(L, 2, 0, 0) == LUA_OK;
    lua_close(L);
    return succeeded;
}

bool shared_to_parcel(const struct frozen *frozen, struct parcel *empty)
{
    return run(pack_table, frozen, empty);
}

const struct frozen_table *shared_from_parcel(const struct parcel *parcel)
{
    const struct frozen_table *table = NULL;
    run(freeze_parcel, parcel, &table);
    return table;
}
