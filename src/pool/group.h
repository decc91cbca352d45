/* The pools that end together: those that one host state, or one pool made in C, created, with
 * the pools that their tasks created in turn. */
#pragma once

#include "pool/pool.h"

/* NULL when out of memory. */
struct pool_group *group_create(void);
struct pool_group *group_retain(struct pool_group *group);
void group_release(struct pool_group *group);
bool group_inherited(const struct pool_group *group);

/* For pools made from now on. Change it only while none of the group's tasks runs. */
struct pool_environment *group_environment(struct pool_group *group);

/* Says something of the whole group, where its pools' warnings go. */
void group_warn(struct pool_group *group, const char *message);

/* As pool_create. It fills in the config's environment, observer, group and member. A pool that
 * serves another is a guest. */
struct pool *group_create_pool(struct pool_group *group, struct pool_config config,
                               const struct pool_settings *settings);

/* Appends a reference to each pool of the process that users are shown, oldest first. */
void pools_list_all(struct buffer *pools);

/* As group_create_pool, for a queue's futures. The pool is in a group of its own, so that `opener`
 * does not wait for it. */
struct pool *group_create_remote_pool(struct pool_group *opener, struct pool_config config,
                                      const struct pool_settings *settings);

bool group_has_remote_pools(const struct pool_group *opener);

/* Appends a reference to each of those, for the caller to close. */
void group_take_remote_pools(struct pool_group *opener, struct buffer *pools);

/* Keeps ended pools listed, for their statistics. */
void group_keep_history(struct pool_group *group);

/* Makes `pool` a guest: its tasks may end waits here, but the group neither waits for it nor
 * shuts it down. Returns false when out of memory. */
bool group_add_guest(struct pool_group *group, struct pool *pool);

/* `for (struct pool_iter iter = {0}; group_next_pool(group, &iter);)` visits every pool, oldest
 * first, with no lock held. Do not leave the loop early. */
struct pool_iter {
    struct pool *pool;
    bool guest;
    bool serves_a_member; /* one that is no guest */
    struct group_member *member;
};
bool group_next_pool(struct pool_group *group, struct pool_iter *iter);

/* From now on its pools take work only from tasks. The grace ends with an abort. */
void group_begin_grace(struct pool_group *group);
bool group_is_in_grace(const struct pool_group *group);

/* Cancels every task, and shuts down pools made later too. Returns how many were unfinished. */
size_t group_abort(struct pool_group *group);
bool group_was_aborted(const struct pool_group *group);

/* Counts the unread failures that have been reported. */
void group_count_unread(struct pool_group *group);
size_t group_unread_count(const struct pool_group *group);

/* Lets go of the pools still listed, and of the creator's reference. */
void group_dissolve(struct pool_group *group);
