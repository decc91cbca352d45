/* Lays descriptions over a state. An object is copied when it is first needed. One that the state
 * has a copy of already gets only what differs between its old record and its new one, so what
 * `init` or an earlier task has changed stays. Originals are never touched. All of these may raise.
 */
#pragma once

#include "transfer/description.h"

/* `flags` are those of parcel_unpack. */

/* Makes it the state's own: its globals, standard tables and modules. NULL is harmless. */
void overlay_apply(lua_State *L, const struct description *description, unsigned flags);

/* Only brings the state's copies up to its records. */
void overlay_update(lua_State *L, const struct description *description, unsigned flags);

/* Pushes the object. The description may be NULL, for the state's own. */
void overlay_push(lua_State *L, const struct description *description, uint64_t number,
                  unsigned flags);

/* Likewise for a name, or whatever else a token of the parcel stands for by itself. */
void overlay_push_name(lua_State *L, const struct parcel *parcel, const struct token *name,
                       unsigned flags);

/* Pushes a list of the copies that have changed since they were last looked at, and counts them. */
lua_Integer overlay_push_changed(lua_State *L);

/* Notes those as no longer what their records say, so that a later change can be told. */
void overlay_accept_changes(lua_State *L);

/* For a kept state, before a task: forgets its copies of mere locals, unless they are as new.
 * True if it has. */
bool overlay_forget_locals(lua_State *L, const struct description *next);

/* After init: a module that it has loaded anew takes the place of the script's. */
void overlay_adopt_own_modules(lua_State *L);

/* The submitter's modules and loaders, which package.loaded and package.preload get only when they
 * are asked for. The name is on top of the stack. The first pushes the value, or nil. */
int overlay_serve(lua_State *L, int table);
void overlay_note_served(lua_State *L); /* so that a module which is unloaded is loaded anew */
void overlay_serve_all(lua_State *L);
void overlay_serve_copied(lua_State *L); /* only those that need no copying */

/* ---- Between overlay.c and counterparts.c. Stack indices are absolute. ---- */

struct overlay {
    lua_State *L;
    const struct description *description;
    unsigned flags;
    int numbers, objects, digests, keeper;
    int queue, waiting, strings; /* nil until needed */
    lua_Integer queued, filled, waiting_count;
    int depth;
};

/* Pushes the object, or nil, without making it. */
static inline int overlay_push_known(const struct overlay *overlay, uint64_t number)
{
    return lua_rawgeti(overlay->L, overlay->objects, (lua_Integer)number);
}

/* Pushes a value of the record, whole. */
void overlay_push_token(struct overlay *overlay, const struct record *record,
                        const struct token *token);

/* Notes that the object stands for the record. */
void overlay_note_copy(struct overlay *overlay, int object, const struct record *record);

/* Brings all of the state's copies from `before`, which may be NULL, to the overlay's description.
 */
void overlay_advance(struct overlay *overlay, const struct description *before);

/* Brings the object from one record to the other. With no `before`, it keeps nothing of its own. */
void overlay_change(struct overlay *overlay, int object, const struct record *before,
                    const struct record *record);

/* counterparts.c: loads the homes of all that the object reaches and the state lacks. */
void counterparts_load(struct overlay *overlay, uint64_t number);

/* Lets the state's own object, on top of the stack, stand for that number, and likewise whatever
 * the same paths lead to. With `as_of`, they stay as they are, but for what has changed since that.
 * Those from init replace the copies that the state has. */
void counterparts_bind(struct overlay *overlay, uint64_t number, const struct description *as_of,
                       bool is_from_init);

/* Takes a name out of package.loaded, so that the description's module is served for it. */
void counterparts_unload(lua_State *L, int name);

/* The opener of a library that is loaded here, or NULL. */
lua_CFunction counterparts_opener(struct overlay *overlay, uint64_t home);

/* ---- Between the overlay's files ---- */

/* NULL unless the token stands for a described object. */
static inline const struct record *overlay_record_for(const struct overlay *overlay,
                                                      const struct token *token)
{
    return token->tag == TAG_NUMBERED ? description_find(overlay->description, token->number)
                                      : NULL;
}

/* Of the value on top of the stack: it is neither a copy nor anything that every state has. */
bool overlay_is_own(lua_State *L);

/* A module that `init` has loaded anew opens its own connections, so it takes no placeholder. */
bool overlay_keeps_own_slot(const struct overlay *overlay, int object, const struct record *new);
int overlay_open(lua_State *L, struct overlay *overlay, const struct description *description,
                 unsigned flags);
void overlay_ensure_list(lua_State *L, int index);
void overlay_push_keeper(const struct overlay *overlay);
/* A baseline is kept by the description that it is attached to. */
void overlay_set_record(struct overlay *overlay, int object, const struct record *record);
void overlay_set_digest(const struct overlay *overlay, int object, bool is_as_described);
void overlay_push_standard(lua_State *L, uint64_t number);
/* Pops a key and a value. A function's keys are the places of its upvalues. */
void overlay_set_slot(struct overlay *overlay, int object, const struct record *record);
void overlay_fill_function(struct overlay *overlay, int function, const struct record *before,
                           const struct record *record, bool is_new);
