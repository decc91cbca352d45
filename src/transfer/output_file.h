/* A file that is open for writing travels to a task as a handle to a sink. The file stays its
 * owner's, who may go on using it. Stack indices here are absolute, and everything may raise. */
#pragma once

#include "os/output.h"
#include "transfer/handle.h"

extern const struct handle_type output_file_type;

/* The sink of such a file, borrowed from it; or NULL for any other value. */
struct sink *output_file_share(lua_State *L, int index);

/* Before the file goes elsewhere. Tasks then find it closed. */
void output_file_unshare(lua_State *L, int index);

/* What io.output() gives. */
void output_file_push_default(lua_State *L);

/* Joins the arguments from `first` on, as file:write would. It takes the top of the stack. */
struct joined {
    const char *text;
    size_t size;
    int bad_argument; /* or 0. Lua writes those before it, and then raises */
    luaL_Buffer buffer;
};
void join_written(lua_State *L, int first, struct joined *joined);

static inline void check_joined(lua_State *L, const struct joined *joined)
{
    if (joined->bad_argument) {
        luaL_checkstring(L, joined->bad_argument);
    }
}

/* Return what a file's method does. The file is at 1. */
int output_file_write(lua_State *L);
int output_file_flush(lua_State *L);
int output_file_refuse(lua_State *L);
