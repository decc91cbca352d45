/* The command inside a Lua interpreter, which lends it only Lua's functions. A rock has this. */
#include "cli/cli.h"

#include "tidepool.h"

#include <lauxlib.h>
#include <signal.h>
#include <stdlib.h>

/* (the script's path, its arguments...) Never returns. */
TIDEPOOL_API int tidepool_run_command(lua_State *L);

int tidepool_run_command(lua_State *L)
{
    int count = lua_gettop(L);
    char **words = lua_newuserdatauv(L, ((size_t)count + 1) * sizeof *words, 0);
    for (int i = 0; i < count; i++) {
        words[i] = (char *)luaL_checkstring(L, i + 1);
    }
    words[count] = NULL;
    signal(SIGINT, SIG_DFL); /* the interpreter's handler would stop a state that no longer runs */
    exit(command_main(count, words, words[0]));
}
