/* print and write whose text other threads cannot cut into, and that stay above a progress bar. */
#pragma once

#include "stdlib/replace.h"

void output_install(lua_State *L, library_replacer *replace);

/* io.open, as a function that wraps it. A file that is appended to is written in whole lines, since
 * other tasks may have it open too. */
int output_open(lua_State *L);

/* A task's write to a broken stdout then ends the process by SIGPIPE, as the script's would. */
void output_own_process(void);
