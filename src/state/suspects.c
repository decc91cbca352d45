#include "state/suspects.h"

#include "state/guard.h"
#include "state/library.h"
#include "value/code.h"

#include <ctype.h>
#include <lauxlib.h>
#include <string.h>

/* In Lua 5.4's bytecode, a short string constant is this byte, its size plus one with the top bit
 * set, and its bytes. */
enum { SHORT_STRING_TAG = 4, LAST_SIZE_BYTE = 0x80, LONGEST_NAME = 40, MAX_LIST = 1024 };

static size_t name_length(const char *text, size_t most)
{
    size_t length = 0;
    while (length < most && (isalnum((unsigned char)text[length]) || text[length] == '_')) {
        length++;
    }
    return length;
}

/* Lua does not name a nil that is passed or compared, so every name in the function is listed. */
static size_t list_constants(lua_State *L, char list[MAX_LIST])
{
    lua_Debug frame;
    for (int level = 1;; level++) {
        if (!lua_getstack(L, level, &frame)) {
            return 0;
        }
        lua_getinfo(L, "S", &frame);
        if (*frame.what != 'C') {
            break;
        }
    }
    lua_getinfo(L, "f", &frame);
    struct blob *code = code_dump(L, "");
    lua_pop(L, 1);
    size_t size = 0;
    for (size_t at = 0; code && at + 2 < code->size && size + LONGEST_NAME < MAX_LIST; at++) {
        size_t length = (size_t)(unsigned char)code->bytes[at + 1] - LAST_SIZE_BYTE - 1;
        if (code->bytes[at] == SHORT_STRING_TAG && length - 1 < LONGEST_NAME &&
            name_length(code->bytes + at + 2, length) == length) {
            memcpy(list + size, code->bytes + at + 2, length);
            size += length;
            list[size++] = ' ';
        }
    }
    blob_release(code);
    return size;
}

static void push_undefined(lua_State *L, const char *list, size_t size)
{
    lua_pushglobaltable(L);
    lua_pushliteral(L, "");
    for (const char *name = list; name < list + size;) {
        size_t length = name_length(name, LONGEST_NAME);
        bool withheld = sandbox_removes(lua_pushlstring(L, name, length)) && in_sandbox();
        bool undefined = lua_rawget(L, -3) == LUA_TNIL && !withheld;
        lua_pop(L, 1);
        if (undefined) {
            lua_pushlstring(L, name, length + 1);
            lua_concat(L, 2);
        }
        name += length + 1;
    }
    lua_remove(L, -2);
}

void suspects_push(lua_State *L, int index)
{
    static const char named[] = "nil value (global '";
    const char *message = lua_type(L, index) == LUA_TSTRING ? lua_tostring(L, index) : "";
    const char *name = strstr(message, named);
    char list[MAX_LIST] = "";
    size_t size = 0;
    if (name) {
        name += sizeof named - 1;
        size = name_length(name, LONGEST_NAME);
        memcpy(list, name, size);
        list[size++] = ' ';
    } else if (strstr(message, "got nil") || strstr(message, "with nil") ||
               strstr(message, "nil with") || strstr(message, "(field '?')")) {
        size = list_constants(L, list);
    }
    push_undefined(L, list, size);
}
