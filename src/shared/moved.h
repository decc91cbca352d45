/* tidepool.move: an open file or socket, on its way to one other state. */
#pragma once

#include "transfer/handle.h"

int moved_move(lua_State *L);

extern const struct handle_type moved_type;
extern atomic_int moved_count; /* of those in this process that have yet to arrive */

/* What crosses to another process. */
struct moved;
struct moved_form {
    const char *type;
    int descriptor;
    const char *bytes;
    size_t size;
    int write_error; /* of the bytes that a file still had to write, or 0 */
};

/* Nobody else can receive it until the loan ends. False if it is gone. */
bool moved_lend(struct moved *moved, struct moved_form *form);
void moved_end_loan(struct moved *moved, bool has_crossed);

/* Gives a parcel's attachment, which owns the descriptor. NULL for a bad form, or without memory.
 */
struct moved *moved_adopt(const struct moved_form *form);

#define CURE_FOR_GONE "keep what the first delivery gave; for retries or a map, open it in the task"
