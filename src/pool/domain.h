/* The pools that end together: those that one host state, or one pool made in C, created, with
 * the pools that their tasks created in turn. */
#pragma once

#include "pool/pool.h"

/* NULL when out of memory. */
struct domain *domain_create(void);
struct domain *domain_retain(struct domain *domain);
void domain_release(struct domain *domain);
bool domain_inherited(const struct domain *domain);

/* For pools made from now on. Change it only while none of the domain's tasks runs. */
struct pool_environment *domain_environment(struct domain *domain);

/* Keeps ended pools listed, for their statistics. */
void domain_keep_history(struct domain *domain);

/* Makes `pool` a guest: its tasks may end waits here, but the domain neither waits for it nor
 * shuts it down. Returns false when out of memory. */
bool domain_host_guest(struct domain *domain, struct pool *pool);

/* `for (struct tour tour = {0}; domain_tour(domain, &tour);)` visits every pool, oldest first,
 * holding a reference and no lock. Do not leave the loop early. */
struct tour {
    struct pool *pool;
    bool guest;
};
bool domain_tour(struct domain *domain, struct tour *tour);

/* Cancels every task, and shuts down pools made later too. Returns how many were unfinished. */
size_t domain_abort(struct domain *domain);

/* Finishes accepted work and ends the pools. Stuck workers stay behind. */
void domain_finish(struct domain *domain);

/* Reports the failures that nobody has read yet; with NULL, those of every domain. */
void domain_report_unread(const struct domain *domain);
size_t domain_unread_count(const struct domain *domain);

/* Lets go of the pools still listed, and of the creator's reference. */
void domain_dissolve(struct domain *domain);

/* Shuts one pool down and waits for all but its stuck workers. Outside a task, it cancels tasks
 * whose waits nothing can end any more, in its domain or in that of the `closer`, if any. */
enum wait_result pool_close(struct pool *pool, struct domain *closer);

/* The same, to the end, whatever signals come and even if the calling task is stopped. */
void pool_close_fully(struct pool *pool);
