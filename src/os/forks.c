#include "os/forks.h"
#include "os/platform.h"

#include <pthread.h>

unsigned forks_so_far;

static struct {
    _Alignas(CACHE_LINE) pthread_mutex_t mutex;
} locks[GLOBAL_LOCK_COUNT];
static pthread_once_t prepared = PTHREAD_ONCE_INIT;

static void lock_all(void)
{
    for (int i = 0; i < GLOBAL_LOCK_COUNT; i++) {
        pthread_mutex_lock(&locks[i].mutex);
    }
}

static void unlock_all(void)
{
    for (int i = 0; i < GLOBAL_LOCK_COUNT; i++) {
        pthread_mutex_unlock(&locks[i].mutex);
    }
}

static void enter_child(void)
{
    forks_so_far++;
    unlock_all();
}

static void prepare(void)
{
    for (int i = 0; i < GLOBAL_LOCK_COUNT; i++) {
        pthread_mutex_init(&locks[i].mutex, NULL);
    }
    pthread_atfork(lock_all, unlock_all, enter_child);
}

void global_lock(enum global_lock lock)
{
    pthread_once(&prepared, prepare);
    pthread_mutex_lock(&locks[lock].mutex);
}

void global_unlock(enum global_lock lock)
{
    pthread_mutex_unlock(&locks[lock].mutex);
}

unsigned fork_generation(void)
{
    pthread_once(&prepared, prepare);
    return forks_so_far;
}
