/* The comparisons that are made in C. Each case prints seconds for one unit of work. */
#include "os/clock.h"
#include "tidepool.h"

#include <glib.h>
#include <lauxlib.h>
#include <lualib.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <uv.h>

/* Each task marks its own byte, which shows that it ran and makes no threads contend. */
static char *marks;

static void require(bool condition)
{
    if (!condition) {
        fputs("the benchmark gave a wrong result\n", stderr);
        exit(EXIT_FAILURE);
    }
}

static double since(int64_t began, size_t count)
{
    return span_to_seconds(clock_now() - began) / (double)count;
}

static double since_all_marked(int64_t began, size_t count)
{
    double time = since(began, count);
    require(memchr(marks, 0, count) == NULL);
    return time;
}

static int mark(void *byte)
{
    *(char *)byte = 1;
    return 0;
}

static double tidepool_tasks(size_t count)
{
    tidepool_options options;
    tidepool_pool *pool;
    tidepool_options_init(&options, sizeof options);
    options.max_workers = 2;
    int64_t began = clock_now();
    require(tidepool_create(&pool, &options) == TIDEPOOL_OK);
    for (size_t i = 0; i < count; i++) {
        tidepool_submit(pool, mark, marks + i, NULL, NULL);
    }
    tidepool_destroy(pool);
    return since_all_marked(began, count);
}

static void libuv_mark(uv_work_t *request)
{
    mark(request->data);
}

static double libuv_tasks(size_t count)
{
    int64_t began = clock_now();
    uv_work_t *requests = malloc(count * sizeof *requests);
    for (size_t i = 0; i < count; i++) {
        requests[i].data = marks + i;
        uv_queue_work(uv_default_loop(), &requests[i], libuv_mark, NULL);
    }
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    free(requests);
    return since_all_marked(began, count);
}

static void glib_mark(void *byte, void *unused)
{
    (void)unused;
    mark(byte);
}

static double glib_tasks(size_t count)
{
    int64_t began = clock_now();
    GThreadPool *pool = g_thread_pool_new(glib_mark, NULL, 2, true, NULL);
    for (size_t i = 0; i < count; i++) {
        g_thread_pool_push(pool, marks + i, NULL);
    }
    g_thread_pool_free(pool, false, true);
    return since_all_marked(began, count);
}

static void *sleep_and_mark(void *byte)
{
    nanosleep(&(struct timespec){.tv_nsec = 100 * MILLISECOND}, NULL);
    mark(byte);
    return NULL;
}

static double bare_sleepers(size_t count)
{
    pthread_t *threads = malloc(count * sizeof(pthread_t));
    int64_t began = clock_now();
    for (size_t i = 0; i < count; i++) {
        require(pthread_create(&threads[i], NULL, sleep_and_mark, marks + i) == 0);
    }
    for (size_t i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
    }
    free(threads);
    return since_all_marked(began, count) * (double)count;
}

static GAsyncQueue *there, *back;

static void *bounce(void *count)
{
    for (size_t i = 0; i < *(size_t *)count; i++) {
        g_async_queue_push(back, g_async_queue_pop(there));
    }
    return NULL;
}

static void *stream(void *count)
{
    for (size_t i = 0; i < *(size_t *)count; i++) {
        g_async_queue_push(back, marks + i);
    }
    return NULL;
}

static double glib_messages(size_t count, void *(*peer)(void *))
{
    pthread_t thread;
    there = g_async_queue_new();
    back = g_async_queue_new();
    int64_t began = clock_now();
    pthread_create(&thread, NULL, peer, &count);
    for (size_t i = 0; i < count; i++) {
        if (peer == bounce) {
            g_async_queue_push(there, marks + i);
        }
        mark(g_async_queue_pop(back));
    }
    pthread_join(thread, NULL);
    return since_all_marked(began, count);
}

static double glib_round_trip(size_t count)
{
    return glib_messages(count, bounce);
}

static double glib_stream(size_t count)
{
    return glib_messages(count, stream);
}

static sem_t answered;

static void answer(int signal_number)
{
    (void)signal_number;
    sem_post(&answered);
}

static void *stay_busy(void *done)
{
    while (!*(atomic_bool *)done) {
    }
    return NULL;
}

static int compare(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) -
           (*(const double *)one < *(const double *)other);
}

/* The median time to signal a busy thread and be woken by its handler. */
static double signal_round_trip(size_t count)
{
    double *samples = malloc(count * sizeof *samples);
    atomic_bool done = false;
    pthread_t thread;
    sem_init(&answered, false, 0);
    sigaction(SIGURG, &(struct sigaction){.sa_handler = answer}, NULL);
    pthread_create(&thread, NULL, stay_busy, &done);
    for (size_t i = 0; i < count; i++) {
        int64_t began = clock_now();
        pthread_kill(thread, SIGURG);
        sem_wait(&answered);
        samples[i] = since(began, 1);
    }
    done = true;
    pthread_join(thread, NULL);
    qsort(samples, count, sizeof *samples, compare);
    double median = samples[count / 2];
    free(samples);
    return median;
}

static void *make_states(void *count)
{
    for (size_t i = 0; i < *(size_t *)count; i++) {
        lua_State *L = luaL_newstate();
        luaL_openlibs(L);
        require(!luaL_dostring(L, "require 'dkjson' require 'pl.List' require 'pl.stringx'"));
        lua_close(L);
    }
    return NULL;
}

/* On two threads, as the pool has. */
static double new_states(size_t count)
{
    size_t half = count / 2;
    pthread_t thread;
    int64_t began = clock_now();
    pthread_create(&thread, NULL, make_states, &half);
    make_states(&half);
    pthread_join(thread, NULL);
    return since(began, count);
}

/* They are kept, as actors are. */
static double bare_states(size_t count)
{
    int64_t began = clock_now();
    for (size_t i = 0; i < count; i++) {
        luaL_openlibs(luaL_newstate());
    }
    return (double)(clock_now() - began) / SECOND / (double)count;
}

int main(int argc, char **argv)
{
#define CASE(name)                                                                                 \
    {                                                                                              \
#name, name                                                                                \
    }
    static const struct {
        const char *name;
        double (*run)(size_t count);
    } cases[] = {CASE(tidepool_tasks),  CASE(libuv_tasks), CASE(glib_tasks),
                 CASE(bare_sleepers),   CASE(glib_stream), CASE(signal_round_trip),
                 CASE(glib_round_trip), CASE(new_states),  CASE(bare_states)};
    for (size_t i = 0; argc == 3 && i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(argv[1], cases[i].name) == 0) {
            size_t count = strtoul(argv[2], NULL, 10);
            marks = calloc(count, 1);
            printf("%g\n", cases[i].run(count));
            return EXIT_SUCCESS;
        }
    }
    fputs("usage: native case count\n", stderr);
    return EXIT_FAILURE;
}
