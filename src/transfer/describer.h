/* Writes a description. Stack indices here are absolute, and everything may raise.
 *
 * From the objects that it is given, it follows upvalues, fields and metatables; the globals that
 * their code names; and the modules that it requires by a constant. Where code may name others, it
 * also takes those that it can, but a task makes its copies only as it needs them. */
#pragma once

#include "transfer/description.h"
#include "transfer/seen.h"

enum reach_flag {
    REACHES_GLOBALS = 1,
    REACHES_ANY_GLOBAL = 2,
    REACHES_ANY_MODULE = 4,
    REACHES_STRINGS = 8 /* even if it is given none */
};

/* The describer's values lie on the stack, in this order. Each is nil until it is needed. */
enum describer_slot {
    BASE_NAMES, /* the next two, of the reach that it adds to */
    BASE_CELLS,
    NAMES_MET, /* a name -> enum name_use */
    CELLS_MET, /* a cell's address -> its number; that number -> a function's and its place there */
    QUEUE,     /* for each object: itself, a label of where the walk began, and its key */
    WATCHED,   /* what else must stay as it is, or alive, for the description to be true */
    RECURRING, /* if it is a table, it gets the objects that an earlier hand-over had too */
    ENVIRONMENTS,
    PRESENT_ROOT, /* what the next object is queued with */
    PRESENT_KEY,
    DESCRIBER_SLOTS
};

enum name_use { AS_GLOBAL = 1, AS_MODULE = 2, IN_ENVIRONMENT = 4 };

struct describer {
    lua_State *L;
    int slots;
    enum coverage coverage;
    bool to_process;
    const struct description
        *base;                 /* may be NULL; what it has is not described again unless told */
    const char *module;        /* for DESCRIBES_MODULE */
    const struct seen *copied; /* may be NULL: what a parcel has copies of */
    bool has_collided;         /* one of those has since been described */

    unsigned reach; /* enum reach_flag, with those of the base */
    unsigned base_reach;
    bool has_base;             /* a reach, which may have needed no description */
    unsigned standard_written; /* as `due`, once it has finished */
    unsigned due;              /* a bit for each standard table that needs a record */
    size_t settled_at;         /* 1 more than `queued` then */
    bool is_speculating;       /* on what the task may or may not reach */
    bool is_in_record, is_in_new_object;
    bool has_effects, has_pointer;
    bool has_new_deviation; /* a standard table differs from a new state's for the first time */
    size_t queued, written;
    size_t recurring_weight; /* of the records that an earlier hand-over wrote too */
    uint32_t paths;
    struct buffer out, attachments, records;
    struct seen seen;
};

/* The first takes no stack. The second pushes its slots. */
void describer_init(struct describer *describer, lua_State *L, enum coverage coverage);
void describer_push_slots(struct describer *describer);
void describer_free(struct describer *describer);

static inline int slot_at(const struct describer *describer, enum describer_slot slot)
{
    return describer->slots + (int)slot;
}

/* Makes the slot a table if it is nil. */
int describer_table(struct describer *describer, enum describer_slot slot);

/* The object's number if it is described already, here or in the base; or else 0. */
uint64_t describer_find(struct describer *describer, int object);

bool describer_is_writing(const struct describer *describer, int object); /* and not the base */

/* The number of a described function that has the cell, plus its place there; or else 0. */
uint64_t describer_find_cell(struct describer *describer, const void *cell);

/* For a function that shares such a cell, and so needs that one. */
void describer_note_cell_used(struct describer *describer, uint64_t place);

/* Describes an object and all that it reaches, and gives its number. */
uint64_t describe(struct describer *describer, int object, bool is_environment);

/* Likewise for one that lasts like a global, though none reaches it. */
void describe_as_world(struct describer *describer, int object);

/* Likewise for one that the base has, and that has changed. */
void describe_again(struct describer *describer, int object);

/* Only what the code of a Lua function names. */
void describe_names_in(struct describer *describer, int function);

/* Notes what a task can reach through a standard value. */
void describe_standard(struct describer *describer, int number);

/* describe_standard.c: walks on through the standard tables. The second then ends the walk, and
 * gives NULL if nothing needs describing. */
void describer_settle(struct describer *describer);
struct description *describer_finish(struct describer *describer);

/* Pushes the first local that could not travel, if there is one. */
bool description_push_refused(lua_State *L, const struct description *description);

/* ---- For the packer too ---- */

/* The number of an original or a copy. It gets one if it has none, and `is_new` then says so. */
uint64_t number_of(lua_State *L, int object, bool *is_new);

/* A class, or an empty table that was made to be compared. */
bool is_class_or_sentinel(lua_State *L, int table);

/* Of the string key and the value on top of the stack. Data may have keys such as __type too. */
static inline bool is_metamethod(lua_State *L)
{
    const char *key = lua_tostring(L, -2);
    return key[0] == '_' && key[1] == '_' && (lua_isfunction(L, -1) || strcmp(key, "__index") == 0);
}

/* Whether reading a table that lacks a key leads to the globals. It may call Lua. */
bool inherits_globals(lua_State *L, int table);

/* Writes a value by its name, if it is a module's. Data goes so only if it `takes_data`. */
bool put_name(lua_State *L, struct buffer *out, struct buffer *attachments, uint32_t *paths,
              int index, bool takes_data);

/* ---- Between the describer's files ---- */

void describer_put_value(struct describer *describer, int index);
void describer_put_pair(struct describer *describer, int key);
void describer_push_queued(const struct describer *describer, size_t place);
void describer_drain(struct describer *describer);
void describer_set_root(struct describer *describer, const char *kind, int name);
unsigned describer_use_of(struct describer *describer, int name); /* enum name_use */
void describer_watch(struct describer *describer, int value);
void describer_name_global(struct describer *describer, const char *name);
void describer_write_home(struct describer *describer, int home, struct record *record);
void describer_write_object(struct describer *describer, int object, struct record *record);
void describer_note_collision(struct describer *describer, const void *address);
/* Of the key on top of the stack, which it pops: the integer in the slot's table or the base's. */
uint64_t describer_look_up_met(struct describer *describer, enum describer_slot own,
                               enum describer_slot base);
bool describer_is_in_a_module(const struct describer *describer);
/* NULL if it is not in the queue. Valid until the next object is. */
struct record *describer_record_in_queue(const struct describer *describer, const void *address);
uint64_t describer_refer_to(struct describer *describer, int object);
/* A function's environment is copied like any table, unless a function leads it to the globals:
 * under busted, that would bring the whole test run along. */
uint64_t describer_refer_to_environment(struct describer *describer, int object);
