/* Warns of what a script has and its tasks lack: its globals, and its changes to modules.
 *
 * A hand-over cannot afford to look for these. So tasks note each missing global that they read,
 * and each module as they first load it, and the script compares the notes with what it has
 * whenever it next uses tidepool. */
#pragma once

#include "base/buffer.h"

#include <lua.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct left_behind;

/* NULL when out of memory. Releasing NULL is harmless. */
struct left_behind *left_behind_create(void);
struct left_behind *left_behind_retain(struct left_behind *notes);
void left_behind_release(struct left_behind *notes);

/* In a task. These never raise, and do nothing when out of memory. */

void left_behind_note_global(struct left_behind *notes, const char *name);

enum load_moment { LOADED_BY_TASK, LOADED_IN_PREPARING, PREPARING_IS_OVER };
void left_behind_note_modules(struct left_behind *notes, lua_State *L, uint64_t pool,
                              enum load_moment moment);

/* A worker process passes on its new notes. Those of modules are taken only if `is_trusted`. */
struct frame;
void left_behind_put(struct left_behind *notes, struct frame *frame);
void left_behind_take(struct left_behind *notes, struct frame *frame, uint64_t pool,
                      bool is_trusted);

/* In the script. */

bool left_behind_has_news(const struct left_behind *notes);

/* Pushes a list of the warnings that this state has not had yet. It compares the new notes, and
 * again those of `pool` unless that is 0. */
void left_behind_compare(struct left_behind *notes, lua_State *L, uint64_t pool);

/* module_fields.c: a module's settings as text, so that two states can compare them: for each
 * field, and for each field of a small table in it, a key and a value, both ended by a NUL. */
/* Of the table on top of the stack. Never raises. False if it has too many fields to compare. */
bool module_fields_describe(lua_State *L, struct buffer *fields);

/* The value of `key`, or "nil". */
const char *module_fields_find(const char *fields, size_t size, const char *key);
