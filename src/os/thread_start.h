/* Starting threads, and joining those that have ended. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Starts a joinable thread in which only faults and `interrupt_signal` are deliverable. */
bool thread_start(void *(*body)(void *), void *argument, size_t stack_size, int interrupt_signal);

/* An ending thread leaves itself to be joined, and must then join the one that it displaced. So at
 * most one ended thread is ever unjoined, and thread_join_last joins that. */
struct exited_thread {
    pthread_t id;
    unsigned generation;
    bool present;
    void *stack;
};
struct exited_thread thread_take_self(void); /* for one that someone else is sure to join */
struct exited_thread thread_announce_exit(void);
void thread_join(struct exited_thread exited);
void thread_join_last(void);
