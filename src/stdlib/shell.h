/* os.execute and io.popen, for tasks and for the script, by way of guard/commands.h. */
#pragma once

#include "stdlib/replace.h"

void shell_install(lua_State *L, library_replacer *replace);
