#include "base/process.h"

#include <pthread.h>

unsigned process_forks;

static pthread_mutex_t locks[PROCESS_LOCK_COUNT];
static pthread_once_t prepared = PTHREAD_ONCE_INIT;

static void lock_all(void)
{
    for (int i = 0; i < PROCESS_LOCK_COUNT; i++) {
        pthread_mutex_lock(&locks[i]);
    }
}

static void unlock_all(void)
{
    for (int i = 0; i < PROCESS_LOCK_COUNT; i++) {
        pthread_mutex_unlock(&locks[i]);
    }
}

static void enter_child(void)
{
    process_forks++;
    unlock_all();
}

static void prepare(void)
{
    for (int i = 0; i < PROCESS_LOCK_COUNT; i++) {
        pthread_mutex_init(&locks[i], NULL);
    }
    pthread_atfork(lock_all, unlock_all, enter_child);
}

void process_lock(enum process_lock lock)
{
    pthread_once(&prepared, prepare);
    pthread_mutex_lock(&locks[lock]);
}

void process_unlock(enum process_lock lock)
{
    pthread_mutex_unlock(&locks[lock]);
}

unsigned process_generation(void)
{
    pthread_once(&prepared, prepare);
    return process_forks;
}
