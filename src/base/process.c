#include "base/process.h"
#include "base/platform.h"

#include <pthread.h>

unsigned process_forks;

static struct {
    _Alignas(CACHE_LINE) pthread_mutex_t mutex;
} locks[PROCESS_LOCK_COUNT];
static pthread_once_t prepared = PTHREAD_ONCE_INIT;

static void lock_all(void)
{
    for (int i = 0; i < PROCESS_LOCK_COUNT; i++) {
        pthread_mutex_lock(&locks[i].mutex);
    }
}

static void unlock_all(void)
{
    for (int i = 0; i < PROCESS_LOCK_COUNT; i++) {
        pthread_mutex_unlock(&locks[i].mutex);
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
        pthread_mutex_init(&locks[i].mutex, NULL);
    }
    pthread_atfork(lock_all, unlock_all, enter_child);
}

void process_lock(enum process_lock lock)
{
    pthread_once(&prepared, prepare);
    pthread_mutex_lock(&locks[lock].mutex);
}

void process_unlock(enum process_lock lock)
{
    pthread_mutex_unlock(&locks[lock].mutex);
}

unsigned process_generation(void)
{
    pthread_once(&prepared, prepare);
    return process_forks;
}
