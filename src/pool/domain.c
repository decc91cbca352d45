/* Who belongs to a domain. */
#include "pool/domain.h"

#include "pool/internal.h"
#include "pool/trace.h"

#include <stdio.h>
#include <stdlib.h>

struct member {
    struct list link;
    struct pool *pool; /* a reference: this is what keeps an unowned pool alive until it ends */
    bool guest;
};

struct domain {
    atomic_uint references;
    atomic_size_t unread;
    unsigned generation;
    struct pool_environment environment;
    struct list link; /* in `undissolved`, under LOCK_UNREAD */

    struct lock lock;    /* guards the rest */
    struct list members; /* by pool number */
    bool keeps_history;
    bool aborted;
};

static struct list undissolved = {&undissolved, &undissolved};

static size_t count_unfinished(struct pool *pool)
{
    pool_lock(pool);
    size_t unfinished = pool->unfinished;
    pool_unlock(pool);
    return unfinished;
}

static struct domain *take_undissolved(void)
{
    process_lock(LOCK_UNREAD);
    struct list *link = list_pop(&undissolved);
    struct domain *domain = link ? domain_retain(CONTAINER_OF(link, struct domain, link)) : NULL;
    process_unlock(LOCK_UNREAD);
    return domain;
}

/* A process that calls exit with pools still open is not held up, but is told what it loses. */
static void report_at_exit(void)
{
    for (struct domain *domain; (domain = take_undissolved()); domain_release(domain)) {
        for (struct tour tour = {0}; !domain_inherited(domain) && domain_tour(domain, &tour);) {
            size_t unfinished = tour.pool->domain == domain ? count_unfinished(tour.pool) : 0;
            if (unfinished > 0) {
                char message[320];
                snprintf(message, sizeof message,
                         "the process exits with %zu unfinished task(s) in pool '%.200s'; close "
                         "the pool or the Lua state first",
                         unfinished, tour.pool->name);
                pool_warn(tour.pool, message);
            }
        }
    }
    domain_report_unread(NULL);
    trace_finish_for(NULL);
}

static void register_exit_report(void)
{
    atexit(report_at_exit);
}

struct domain *domain_create(void)
{
    static pthread_once_t registered = PTHREAD_ONCE_INIT;
    struct domain *domain = malloc(sizeof *domain);
    if (!domain) {
        return NULL;
    }
    *domain = (struct domain){.references = 1, .generation = process_generation()};
    list_init(&domain->members);
    pthread_once(&registered, register_exit_report);
    process_lock(LOCK_UNREAD);
    list_append(&undissolved, &domain->link);
    process_unlock(LOCK_UNREAD);
    return domain;
}

struct domain *domain_retain(struct domain *domain)
{
    refcount_add(&domain->references);
    return domain;
}

void domain_release(struct domain *domain)
{
    if (refcount_drop(&domain->references) && !domain_inherited(domain)) {
        free(domain);
    }
}

bool domain_inherited(const struct domain *domain)
{
    return process_inherited(domain->generation);
}

struct pool_environment *domain_environment(struct domain *domain)
{
    return &domain->environment;
}

void domain_keep_history(struct domain *domain)
{
    lock_acquire(&domain->lock);
    domain->keeps_history = true;
    lock_release(&domain->lock);
}

void domain_count_unread(struct domain *domain)
{
    domain->unread++;
}

size_t domain_unread_count(const struct domain *domain)
{
    return domain->unread;
}

static struct member *member_at(struct domain *domain, struct list *link)
{
    return link == &domain->members ? NULL : CONTAINER_OF(link, struct member, link);
}

/* The link of the first member whose pool is numbered `number` or higher, or the list's head. */
static struct list *seek(struct domain *domain, uint64_t number)
{
    struct list *link = &domain->members;
    const struct member *before;
    while ((before = member_at(domain, link->previous)) && before->pool->number >= number) {
        link = link->previous;
    }
    return link;
}

static bool enrol(struct domain *domain, struct pool *pool, bool guest)
{
    lock_acquire(&domain->lock);
    struct list *place = seek(domain, pool->number);
    struct member *member = CONTAINER_OF(place, struct member, link);
    if ((place == &domain->members || member->pool != pool) && (member = malloc(sizeof *member))) {
        member->pool = pool_retain(pool);
        list_append(place, &member->link);
    }
    if (member) {
        member->guest = guest;
    }
    if (domain->aborted && !guest) {
        pool->phase = POOL_ABORTING; /* it is new, and nobody else can see it yet */
    }
    lock_release(&domain->lock);
    return member != NULL;
}

bool domain_add(struct domain *domain, struct pool *pool)
{
    return enrol(domain, pool, false);
}

bool domain_host_guest(struct domain *domain, struct pool *pool)
{
    return enrol(domain, pool, true);
}

void domain_remove(struct domain *domain, struct pool *pool)
{
    lock_acquire(&domain->lock);
    struct member *member = member_at(domain, seek(domain, pool->number));
    bool leaves = member && member->pool == pool && !domain->keeps_history;
    if (leaves) {
        list_remove(&member->link);
    }
    lock_release(&domain->lock);
    if (leaves) {
        free(member);
        pool_release(pool);
    }
}

bool domain_tour(struct domain *domain, struct tour *tour)
{
    struct pool *previous = tour->pool;
    lock_acquire(&domain->lock);
    const struct member *next =
        member_at(domain, seek(domain, previous ? previous->number + 1 : 0));
    *tour = next ? (struct tour){pool_retain(next->pool), next->guest} : (struct tour){0};
    lock_release(&domain->lock);
    if (previous) {
        pool_release(previous);
    }
    return next != NULL;
}

size_t domain_abort(struct domain *domain)
{
    size_t unfinished = 0;
    lock_acquire(&domain->lock);
    domain->aborted = true;
    lock_release(&domain->lock);
    for (struct tour tour = {0}; domain_tour(domain, &tour);) {
        if (!tour.guest) {
            unfinished += count_unfinished(tour.pool);
            pool_shutdown_now(tour.pool);
        }
    }
    return unfinished;
}

static bool has_ended(struct pool *pool)
{
    pool_lock(pool);
    bool ended = pool->phase == POOL_ENDED;
    pool_unlock(pool);
    return ended;
}

void domain_dissolve(struct domain *domain)
{
    process_lock(LOCK_UNREAD);
    list_remove(&domain->link);
    process_unlock(LOCK_UNREAD);
    if (domain_inherited(domain)) {
        return;
    }
    lock_acquire(&domain->lock);
    domain->keeps_history = false;
    lock_release(&domain->lock);
    /* Its own pools that still have threads leave by themselves, when they end. */
    for (struct tour tour = {0}; domain_tour(domain, &tour);) {
        if (tour.pool->domain != domain || has_ended(tour.pool)) {
            domain_remove(domain, tour.pool);
        }
    }
    domain_release(domain);
}
