/* The input is a job's stored values. What decodes must encode, and then decode alike. */
#include "c/check.h"
#include "redis/native.h"

#include <lualib.h>

/* msgpack-c reserves room for as many items as the input claims, and copes with a refusal.
 * libFuzzer itself needs a block of 20 MB. */
const char *__asan_default_options(void) // NOLINT(bugprone-reserved-identifier)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=24";
}

static const char property[] =
    "local encode, decode, input = ...\n"
    "local function are_alike(a, b)\n"
    "  if type(a) ~= 'table' then\n"
    "    return a == b and tostring(a) == tostring(b) or a ~= a and b ~= b\n"
    "  end\n"
    "  for key, value in pairs(a) do\n"
    "    if not are_alike(value, b[key]) then return false end\n"
    "    b[key] = nil\n"
    "  end\n"
    "  return next(b) == nil\n"
    "end\n"
    "local values, problem = decode(input)\n"
    "if not values then return type(problem) == 'string' end\n"
    "local bytes, _, refusal = encode(table.unpack(values, 1, values.n))\n"
    "return bytes and are_alike(values, decode(bytes)) or (refusal or ''):find '30 deep'";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static lua_State *L;
    if (!L) {
        L = luaL_newstate();
        luaL_openlibs(L);
        CHECK(!luaL_loadstring(L, property));
    }
    lua_settop(L, 1);
    lua_pushvalue(L, 1);
    lua_pushcfunction(L, values_encode);
    lua_pushcfunction(L, values_decode);
    lua_pushlstring(L, (const char *)data, size);
    lua_call(L, 3, 1);
    CHECK(lua_toboolean(L, -1));
    return 0;
}
