/* Watches modules as they load, to find those that an image may hold: the *pure* ones, which have
 * no effect outside the state, and come out the same for the same inputs. A call hook sees every C
 * function that a module calls. It notes what those read, and any that it does not know counts
 * against the module. */
#pragma once

#include "state/load_inputs.h"
#include "state/load_report.h"

#include <lua.h>

struct load_watch {
    lua_State *main;
    struct load_inputs inputs;
    struct buffer verdicts; /* of the modules that are not pure */
    unsigned impurities, draws;
    struct verdict latest; /* has the reason for the last of those */
};

/* For the current state, whose main thread is `L`. Ending leaves the watch to be read and freed. */
void load_watch_begin(struct load_watch *watch, lua_State *L);
void load_watch_end(struct load_watch *watch);
void load_watch_free(struct load_watch *watch);

/* Calls `require`, whose argument is on the stack, in this frame. */
int load_watch_require(lua_State *L, struct load_watch *watch, lua_CFunction require,
                       bool is_outermost);

/* `format` takes one name. */
void load_watch_note_impurity(struct load_watch *watch, const char *format, const char *name);

void load_watch_report(const struct load_watch *watch, struct load_report *report, enum cure cure);
