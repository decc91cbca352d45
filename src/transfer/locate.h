/* Words the error for a value that cannot travel. Its path is worked out only now, by a second
 * walk over what the first had entered. */
#pragma once

#include "transfer/parcel.h"
#include "transfer/seen.h"

struct walk {
    const struct sending *sending;
    const struct seen *seen, *described; /* the second may be NULL */
    int first, count;                    /* the values handed over, on the stack */
    int rebuilt;                         /* a table from object to its __transfer's results, or 0 */
};

/* Raises "path: what cannot be <destination><hint>" of the value at the absolute `index`. A NULL
 * `what` stands for the value's type, and a `hint` that is NULL or empty for the cure. */
_Noreturn void refuse_value(lua_State *L, const struct walk *walk, int index, const char *what,
                            const char *hint);

/* For a value that cannot travel: pushes what it is, and gives what to do instead. `sending` is
 * NULL for one that a global or a module holds. */
const char *refusal_push_kind(lua_State *L, int index);
const char *refusal_cure(lua_State *L, int index, const struct sending *sending);
#define CURE_FOR_HANDLE "let the script use it, with `when` or a channel, or use a pool of threads"
