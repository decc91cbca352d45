/* Takes signals over for a while, and delivers them on a thread, in the order of their arrival. */
#pragma once

#include "os/list.h"

#include <stdint.h>

struct subscription {
    uint32_t signals; /* a bit for each number */
    /* Called under LOCK_SUBSCRIPTIONS, and must not block. */
    void (*deliver)(struct subscription *subscription, int signal_number);
    struct list link;
};

/* False if the thread cannot start. */
bool subscription_start(struct subscription *subscription);

/* A signal that has no subscription left gets back the action that it had. */
void subscription_end(struct subscription *subscription);

/* The thread ends with the last subscription. This waits until it has. */
void subscriptions_join_unused_thread(void);

/* Takes the signals over again, after the host has reset its handlers. */
void subscriptions_renew(void);
