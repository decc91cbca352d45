/* Functions and values on their way to a task. */
#include "bind/bind.h"

#include "stdlib/random.h"
#include "value/code.h"
#include "value/error.h"

uint64_t hand_over_key(const struct pool *pool)
{
    const struct backend *backend = backend_of(pool);
    return (backend->config.init.count ? backend->config.serial << 2 : 0) |
           (backend->isolation == ISOLATION_PROCESS ? 2 : 0);
}

struct hand_over hand_over_to(lua_State *L, int pool)
{
    lua_getiuservalue(L, pool, 1);
    return (struct hand_over){hand_over_key(check_pool(L, pool)), lua_gettop(L)};
}

uint64_t hand_over_seed(lua_State *L, struct transfer_cache *cache, const struct pool *pool)
{
    uint64_t seed = seed_draw(L, cache);
    return state_config_of(pool)->sandbox ? 0 : seed;
}

void pack_for_task(lua_State *L, struct pool *pool, int count, struct sending sending,
                   struct parcel *parcel, struct blob **origin)
{
    NOTE_STACK(L);
    int first = lua_gettop(L) - count + 1;
    sending.destination = "sent to a task";
    sending.numbered = sending.leads_with_function = origin != NULL;
    sending.to_sandbox = state_config_of(pool)->sandbox;
    sending.to_process = backend_of(pool)->isolation == ISOLATION_PROCESS;
    if (sending.to_sandbox) {
        sending.route = AS_COPY;
        sending.hand_over = NULL;
    }
    if (origin) {
        lua_pushvalue(L, first); /* a function that travels by name brings no label */
        lua_insert(L, first);
    }
    parcel_pack(L, count, &sending, parcel);
    if (origin) {
        struct blob *code = parcel_leading_code(parcel);
        *origin = code && !code_is_large(code) ? blob_retain(code) : code_label_only(L, first);
        if (!*origin) {
            error_raise_memory(L);
        }
        lua_pop(L, 1);
    }
    ASSERT_STACK(L, -count);
}

static void release_callback(void *callback)
{
    failure_handler_release(&((struct callback *)callback)->handler);
}

struct failure_handler *pack_callback(lua_State *L, enum callback_role role)
{
    static const struct handle_type type = {"tidepool.callback", .release = release_callback};
    if (lua_isnil(L, -1)) {
        return NULL;
    }
    struct handle *handle = handle_new(L, &type);
    struct callback *callback = handle_hold(L, handle, callback_create(role));
    struct map_function *function = callback->function;
    struct sending sending = {callback_role_names[role], "sent to a task", .route = AS_INIT,
                              .hand_over = &(struct hand_over){0}};
    if (!(function->origin = code_label_only(L, lua_gettop(L) - 1))) {
        error_raise_memory(L);
    }
    lua_insert(L, -2);
    parcel_pack(L, 1, &sending, &function->function);
    return &callback->handler;
}
