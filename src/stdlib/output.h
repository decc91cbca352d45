/* print and write whose text other threads cannot cut into, and that stay above a progress bar. */
#pragma once

#include "stdlib/replace.h"

void output_install(lua_State *L, library_replacer *replace);

/* io.open, as a function that wraps it. A file that is appended to is written in whole lines, since
 * other tasks may have it open too. */
int output_open(lua_State *L);

/* For a program that is ours: what it does when a task finds that nobody reads stdout. */
void output_on_broken_pipe(void (*action)(void));
void output_note_broken_pipe(void);
