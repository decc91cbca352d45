#include "pool/group.h"

#include "os/forks.h"
#include "os/lock.h"
#include "pool/reports.h"

#include <stdio.h>
#include <stdlib.h>

/* ---- Failures that nobody has read ---- */

static struct list unread = {&unread, &unread};

static bool was_read(const struct task *task)
{
    return atomic_load_explicit(&task->read, memory_order_relaxed);
}

static void describe(struct buffer *text, const char *lead, struct task *task, enum outcome outcome)
{
    buffer_format(text, "%s: ", lead);
    task_explain(task, outcome, text);
    task->kind->report(task, outcome, text);
}

static void warn(const char *lead, struct task *task, enum outcome outcome)
{
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    describe(&text, lead, task, outcome);
    pool_warn(task->pool, buffer_text(&text));
    buffer_free(&text);
}

/* One that keeps going. */
static void unread_report_run(struct task *task, enum outcome outcome)
{
    warn("a repeating task goes on", task, outcome);
}

/* Its future is seldom looked at before the program ends. */
static bool is_reported_at_once(const struct task *task)
{
    return task_repeats(task) && task->plan->ended_unwatched && !pool_config(task->pool)->on_error;
}

static void unread_add(struct task *task)
{
    /* When everything is cancelled, a task may see another's cancel just before its own. */
    bool is_expected =
        task->outcome == OUTCOME_CANCELLED && group_was_aborted(pool_config(task->pool)->group);
    if (is_expected || task->cause == CAUSE_INPUT) {
        return;
    }
    if (is_reported_at_once(task)) {
        warn("a repeating task has ended", task, task->outcome);
    }
    if (!was_read(task)) {
        global_lock(LOCK_UNREAD);
        list_append(&unread, &task->link);
        global_unlock(LOCK_UNREAD);
    }
}

/* Called with LOCK_UNREAD, which keeps a listed task alive, and lets go of it. */
static void report_and_unlock(struct task *task)
{
    bool due = !list_empty(&task->link) && !was_read(task) && !pool_inherited(task->pool);
    list_remove(&task->link);
    if (due) {
        group_count_unread(pool_config(task->pool)->group);
    }
    if (!due || is_reported_at_once(task)) {
        global_unlock(LOCK_UNREAD);
        return;
    }
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    describe(&text, "unread failure", task, task->outcome);
    struct pool *pool = pool_retain(task->pool);
    global_unlock(LOCK_UNREAD);
    pool_warn(pool, buffer_text(&text));
    pool_release(pool);
    buffer_free(&text);
}

static void unread_drop(struct task *task)
{
    global_lock(LOCK_UNREAD);
    report_and_unlock(task);
}

void unread_report(const struct pool_group *group)
{
    for (;;) {
        global_lock(LOCK_UNREAD);
        struct list *link = unread.next;
        while (link != &unread && group &&
               pool_config(CONTAINER_OF(link, struct task, link)->pool)->group != group) {
            link = link->next;
        }
        if (link == &unread) {
            global_unlock(LOCK_UNREAD);
            return;
        }
        report_and_unlock(CONTAINER_OF(link, struct task, link));
    }
}

/* ---- Groups ---- */

/* Under the group's lock. One that leaves stays listed, and is skipped, while a loop stands on it.
 */
struct group_member {
    struct list link;
    struct list everywhere; /* in `every_pool`, under LOCK_POOLS; not for a guest */
    struct pool *pool; /* a reference: this is what keeps an unowned pool alive until it ends */
    size_t visitors;
    bool guest;
    bool has_left;
};

struct pool_group {
    atomic_uint references;
    atomic_size_t unread;
    atomic_bool aborted, is_in_grace, has_remote_pools;
    unsigned generation;
    struct pool_environment environment;
    struct list link; /* in `undissolved`, under LOCK_UNREAD */

    struct lock lock; /* guards the rest */
    struct list members;
    bool keeps_history;
};

static struct list undissolved = {&undissolved, &undissolved};
static struct list every_pool = {&every_pool, &every_pool};

static struct pool_group *take_undissolved(void)
{
    global_lock(LOCK_UNREAD);
    struct list *link = list_pop(&undissolved);
    struct pool_group *group =
        link ? group_retain(CONTAINER_OF(link, struct pool_group, link)) : NULL;
    global_unlock(LOCK_UNREAD);
    return group;
}

/* A process that calls exit with pools still open is not held up, but is told what it loses. */
static void report_at_exit(void)
{
    for (struct pool_group *group; (group = take_undissolved()); group_release(group)) {
        for (struct pool_iter iter = {0};
             !group_inherited(group) && group_next_pool(group, &iter);) {
            size_t unfinished =
                pool_config(iter.pool)->group == group ? pool_progress(iter.pool).unfinished : 0;
            if (unfinished > 0) {
                char message[320];
                snprintf(message, sizeof message,
                         "the process exits with %zu unfinished task(s) in pool '%s'; close "
                         "the pool or the Lua state first",
                         unfinished, pool_label(iter.pool));
                pool_warn(iter.pool, message);
            }
        }
    }
    unread_report(NULL);
    trace_finish_for(NULL, FOREVER);
}

static void register_exit_report(void)
{
    atexit(report_at_exit);
}

struct pool_group *group_create(void)
{
    static pthread_once_t registered = PTHREAD_ONCE_INIT;
    struct pool_group *group = malloc(sizeof *group);
    if (!group) {
        return NULL;
    }
    *group = (struct pool_group){.references = 1, .generation = fork_generation()};
    list_init(&group->members);
    pthread_once(&registered, register_exit_report);
    global_lock(LOCK_UNREAD);
    list_append(&undissolved, &group->link);
    global_unlock(LOCK_UNREAD);
    return group;
}

struct pool_group *group_retain(struct pool_group *group)
{
    refcount_add(&group->references);
    return group;
}

void group_release(struct pool_group *group)
{
    if (refcount_drop(&group->references) && !group_inherited(group)) {
        free(group);
    }
}

bool group_inherited(const struct pool_group *group)
{
    return is_from_before_fork(group->generation);
}

struct pool_environment *group_environment(struct pool_group *group)
{
    return &group->environment;
}

void group_warn(struct pool_group *group, const char *message)
{
    environment_warn(&group->environment, message);
}

bool group_was_aborted(const struct pool_group *group)
{
    return group->aborted;
}

void group_keep_history(struct pool_group *group)
{
    lock_acquire(&group->lock);
    group->keeps_history = true;
    lock_release(&group->lock);
}

void group_count_unread(struct pool_group *group)
{
    group->unread++;
}

size_t group_unread_count(const struct pool_group *group)
{
    return group->unread;
}

static bool is_own(const struct pool_group *group, const struct pool *pool)
{
    return pool_config(pool)->group == group;
}

/* Releases the lock. The member of one of the group's own pools is freed with that pool. */
static void unlock_and_drop_if_unused(struct pool_group *group, struct group_member *member)
{
    bool is_unused = member->has_left && member->visitors == 0 && !list_empty(&member->link);
    if (is_unused) {
        list_remove(&member->link);
    }
    lock_release(&group->lock);
    if (is_unused) {
        struct pool *pool = member->pool;
        if (!is_own(group, pool)) {
            free(member);
        }
        pool_release(pool);
    }
}

static void on_pool_ended(struct pool *pool)
{
    const struct pool_config *config = pool_config(pool);
    lock_acquire(&config->group->lock);
    config->member->has_left |= !config->group->keeps_history;
    unlock_and_drop_if_unused(config->group, config->member);
}

static void on_pool_freed(struct pool *pool)
{
    global_lock(LOCK_POOLS);
    list_remove(&pool_config(pool)->member->everywhere);
    global_unlock(LOCK_POOLS);
    if (pool_config(pool)->serves) {
        pool_release(pool_config(pool)->serves);
    }
    free(pool_config(pool)->member);
    group_release(pool_config(pool)->group);
}

static void add_member(struct pool_group *group, struct group_member *member, struct pool *pool,
                       bool guest)
{
    ASSERT_HELD(&group->lock);
    *member = (struct group_member){.pool = pool_retain(pool), .guest = guest};
    list_append(&group->members, &member->link);
}

struct pool *group_create_pool(struct pool_group *group, struct pool_config config,
                               const struct pool_settings *settings)
{
    static const struct pool_observer observer = {
        unread_add,   unread_report_run, unread_drop,         on_pool_ended, on_pool_freed,
        &trace_epoch, trace_counts,      trace_begin_attempt, trace_attempt};
    config.environment = group->environment;
    config.observer = &observer;
    config.group = group;
    config.member = malloc(sizeof *config.member);
    struct pool *pool = config.member ? pool_create(&config, settings) : NULL;
    if (!pool) {
        free(config.member);
        return NULL;
    }
    if (config.serves) {
        pool_retain(config.serves);
    }
    lock_acquire(&group_retain(group)->lock);
    add_member(group, config.member, pool, config.serves != NULL);
    lock_release(&group->lock);
    global_lock(LOCK_POOLS);
    list_append(&every_pool, &config.member->everywhere);
    global_unlock(LOCK_POOLS);
    if (group->aborted && !config.serves) {
        pool_shutdown_now(pool);
    } else if (group->is_in_grace && !config.serves) {
        pool_refuse_outsiders(pool);
    }
    return pool;
}

struct pool *group_create_remote_pool(struct pool_group *opener, struct pool_config config,
                                      const struct pool_settings *settings)
{
    struct pool_group *group = group_create();
    if (!group) {
        return NULL;
    }
    group->environment = opener->environment;
    opener->has_remote_pools = config.is_remote = true;
    config.opener = opener;
    struct pool *pool = group_create_pool(group, config, settings);
    group_dissolve(group);
    return pool;
}

static void list_pools(const struct pool_group *opener, struct buffer *pools)
{
    global_lock(LOCK_POOLS);
    LIST_EACH(link, &every_pool) {
        struct pool *pool = CONTAINER_OF(link, struct group_member, everywhere)->pool;
        const struct pool_config *config = pool_config(pool);
        if (!pool_inherited(pool) && !config->serves && config->opener == opener &&
            buffer_reserve(pools, sizeof(struct pool *)) && pool_retain_if_alive(pool)) {
            buffer_append(pools, &pool, sizeof(struct pool *));
        }
    }
    global_unlock(LOCK_POOLS);
}

void pools_list_all(struct buffer *pools)
{
    list_pools(NULL, pools);
}

bool group_has_remote_pools(const struct pool_group *opener)
{
    return opener->has_remote_pools;
}

void group_take_remote_pools(struct pool_group *opener, struct buffer *pools)
{
    if (atomic_exchange(&opener->has_remote_pools, false)) {
        list_pools(opener, pools);
    }
}

static struct group_member *find_member(struct pool_group *group, const struct pool *pool)
{
    ASSERT_HELD(&group->lock);
    if (is_own(group, pool)) {
        return pool_config(pool)->member;
    }
    LIST_EACH(link, &group->members) {
        if (CONTAINER_OF(link, struct group_member, link)->pool == pool) {
            return CONTAINER_OF(link, struct group_member, link);
        }
    }
    return NULL;
}

bool group_add_guest(struct pool_group *group, struct pool *pool)
{
    lock_acquire(&group->lock);
    struct group_member *member = find_member(group, pool);
    if (member) {
        member->guest = true;
    } else if ((member = malloc(sizeof *member))) {
        add_member(group, member, pool, true);
    }
    lock_release(&group->lock);
    return member != NULL;
}

bool group_next_pool(struct pool_group *group, struct pool_iter *iter)
{
    struct group_member *previous = iter->member;
    *iter = (struct pool_iter){0};
    lock_acquire(&group->lock);
    for (struct list *link = (previous ? &previous->link : &group->members)->next;
         link != &group->members && !iter->member; link = link->next) {
        struct group_member *member = CONTAINER_OF(link, struct group_member, link);
        if (!member->has_left) {
            member->visitors++;
            const struct pool *served = pool_config(member->pool)->serves;
            *iter = (struct pool_iter){member->pool, member->guest,
                                       served && !pool_config(served)->member->guest, member};
        }
    }
    if (previous) {
        previous->visitors--;
        unlock_and_drop_if_unused(group, previous);
    } else {
        lock_release(&group->lock);
    }
    return iter->member != NULL;
}

void group_begin_grace(struct pool_group *group)
{
    group->is_in_grace = true;
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        if (!iter.guest) {
            pool_refuse_outsiders(iter.pool);
        }
    }
}

bool group_is_in_grace(const struct pool_group *group)
{
    return group->is_in_grace && !group->aborted;
}

size_t group_abort(struct pool_group *group)
{
    size_t unfinished = 0;
    group->aborted = true;
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        if (!iter.guest) {
            unfinished += pool_progress(iter.pool).unfinished;
            pool_shutdown_now(iter.pool);
        }
    }
    return unfinished;
}

void group_dissolve(struct pool_group *group)
{
    global_lock(LOCK_UNREAD);
    list_remove(&group->link);
    global_unlock(LOCK_UNREAD);
    if (group_inherited(group)) {
        return;
    }
    lock_acquire(&group->lock);
    group->keeps_history = false;
    lock_release(&group->lock);
    /* Its own pools that still have threads leave by themselves, when they end. */
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        if (!is_own(group, iter.pool) || pool_has_ended(iter.pool)) {
            lock_acquire(&group->lock);
            iter.member->has_left = true;
            lock_release(&group->lock);
        }
    }
    group_release(group);
}
