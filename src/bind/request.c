/* A view's task options, read once into the struct that a pool takes. */
#include "bind/bind.h"

enum { OPTIONS = 1, RETRY_IF }; /* its user values */

int core_check_key(lua_State *L)
{
    struct keyed_request unused;
    lua_settop(L, 1);
    if (lua_isboolean(L, 1) || !read_key(L, 1, &unused.key_bytes, &unused.key)) {
        raise_at_caller(L, "the function of option 'key' must return a string or a number (got %s)",
                        lua_type(L, 1) == LUA_TNUMBER ? "NaN" : luaL_typename(L, 1));
    }
    return 1;
}

const struct task_request *request_with_key(lua_State *L, const struct task_request *request,
                                            int key, struct keyed_request *keyed)
{
    read_key(L, key, &keyed->key_bytes, &keyed->key);
    keyed->request = *request;
    keyed->request.key = &keyed->key;
    return &keyed->request;
}

/* (pool, options) Returns nothing if the tasks are plain ones. */
int core_request(lua_State *L)
{
    const struct pool *pool = check_pool(L, 1);
    struct pool_settings settings = {0};
    read_settings(L, 2, &settings, false);
    struct task_request request = {settings.defaults, .fixed_delay = read_flag(L, 2, "fixed_delay"),
                                   .keep_going = read_flag(L, 2, "keep_going")};
    if (!request.settings.given && !request.fixed_delay && !request.keep_going &&
        !read_flag(L, 2, "name") && !read_flag(L, 2, "key") && !read_flag(L, 2, "retry_if")) {
        return 0;
    }
    struct keyed_request *kept = lua_newuserdatauv(L, sizeof *kept, 2);
    lua_pushvalue(L, 2);
    lua_setiuservalue(L, -2, OPTIONS);
    lua_getfield(L, 2, "name");
    request.name = lua_tostring(L, -1);
    lua_getfield(L, 2, "key");
    request.key = read_key(L, -1, &kept->key_bytes, &kept->key) ? &kept->key : NULL;
    lua_pop(L, 2);
    if (!is_inline(pool)) {
        lua_getfield(L, 2, "retry_if");
        request.retry_if = pack_callback(L, CALLBACK_RETRY_IF);
        lua_setiuservalue(L, -2, RETRY_IF);
    }
    kept->request = request;
    return 1;
}

const struct task_request *to_request(lua_State *L, int index)
{
    return lua_touserdata(L, index);
}

int push_request_option(lua_State *L, int request, const char *name)
{
    if (!to_request(L, request)) {
        lua_pushnil(L);
        return LUA_TNIL;
    }
    lua_getiuservalue(L, request, OPTIONS);
    int type = lua_getfield(L, -1, name);
    lua_remove(L, -2);
    return type;
}
