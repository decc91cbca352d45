/* The metatable is the application's, so it has no finalizer of ours. A state therefore sees a
 * proxy, whose user value is the handle that has one. */
#include "shared/userdata.h"

#include "os/external.h"
#include "transfer/error.h"
#include "transfer/weak_table.h"

#include <stdlib.h>
#include <string.h>

struct userdata *userdata_create(const char *type, size_t size, void (*destroy)(void *memory))
{
    size_t type_size = strlen(type) + 1;
    struct userdata *userdata =
        size < PTRDIFF_MAX / 2 ? calloc(1, sizeof *userdata + size + type_size) : NULL;
    if (userdata) {
        atomic_init(&userdata->references, 1);
        userdata->destroy = destroy;
        userdata->type = memcpy(userdata->memory + size, type, type_size);
        userdata->size = size;
        external_add((ptrdiff_t)size);
    }
    return userdata;
}

static void retain(void *userdata)
{
    refcount_add(&((struct userdata *)userdata)->references);
}

static void release(void *object)
{
    struct userdata *userdata = object;
    if (refcount_drop(&userdata->references)) {
        if (userdata->destroy) {
            userdata->destroy(userdata->memory);
        }
        external_add(-(ptrdiff_t)userdata->size);
        free(userdata);
    }
}

/* A state has one proxy for each, so that `==` holds, and it can be a key, with no __eq. */
static void push_proxy(lua_State *L, void *userdata, bool borrows)
{
    static const struct handle_type owner_type = {"tidepool.userdata_owner", .retain = retain,
                                                  .release = release};
    static const char proxies_key;
    error_need_stack(L, LUA_MINSTACK);
    push_weak_registry_table(L, &proxies_key);
    int proxies = lua_gettop(L);
    lua_rawgetp(L, proxies, userdata);
    if (!handle_test(L, -1, userdata_type.name)) {
        struct handle *proxy = lua_newuserdatauv(L, sizeof *proxy, 1);
        *proxy = (struct handle){.marker = NULL};
        lua_replace(L, -2);
        handle_push(L, &owner_type, userdata, borrows);
        *proxy = (struct handle){&handle_marker, &userdata_type, .part = userdata,
                                 .whole = lua_touserdata(L, -1)};
        lua_setiuservalue(L, -2, 1);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, proxies, userdata);
    }
    if (luaL_getmetatable(L, ((struct userdata *)userdata)->type) == LUA_TTABLE) {
        lua_setmetatable(L, -2);
    }
    lua_copy(L, proxies + 1, proxies);
    lua_settop(L, proxies);
}

const struct handle_type userdata_type = {.name = "tidepool.userdata",
                                          .retain = retain,
                                          .release = release,
                                          .push_proxy = push_proxy,
                                          .enters_sandbox = true};
