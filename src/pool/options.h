/* The options that a pool acts on, each declared once as X(name, rule, default). The structs here,
 * Lua's option tables (bind/option_tables.c) and the C API's structs (api/option_structs.c) all
 * follow from these lists. */
#pragma once

#include "os/clock.h"

#include <math.h>
#include <stddef.h>

#define UNLIMITED SIZE_MAX

// clang-format off
#define LIMIT_OPTIONS(X)                          \
    X(min_workers, COUNT, 0)                      \
    X(max_workers, POSITIVE_LIMIT, 2)             \
    X(queue_limit, LIMIT, UNLIMITED)              \
    X(keep_alive, SPAN, 60 * SECOND)              \
    X(growth, GROWTH, GROWTH_IDLE_FIRST)          \
    X(on_full, ON_FULL, ON_FULL_BLOCK)            \
    X(rate, RATE, HUGE_VAL)                       \
    X(max_tasks, POSITIVE_LIMIT, UNLIMITED)

#define TASK_OPTIONS(X)                           \
    X(timeout, POSITIVE_SPAN, FOREVER)            \
    X(memory_limit, POSITIVE_LIMIT, UNLIMITED)    \
    X(priority, INTEGER, 0)                       \
    X(retries, REPEATS, 0)                        \
    X(retry_delay, SPAN, 0)                       \
    X(max_retry_delay, SPAN, FOREVER)             \
    X(retry_jitter, FRACTION, 0)
// clang-format on

enum growth { GROWTH_IDLE_FIRST, GROWTH_SPAWN_FIRST, GROWTH_QUEUE_FIRST };
enum on_full {
    ON_FULL_BLOCK,
    ON_FULL_REJECT,
    ON_FULL_CALLER,
    ON_FULL_DROP_OLDEST,
    ON_FULL_DROP_NEW
};

/* What each rule is kept as. */
#define TYPE_OF_COUNT size_t
#define TYPE_OF_LIMIT size_t /* a count, or UNLIMITED */
#define TYPE_OF_POSITIVE_LIMIT size_t
#define TYPE_OF_SPAN int64_t
#define TYPE_OF_POSITIVE_SPAN int64_t
#define TYPE_OF_INTEGER int64_t
#define TYPE_OF_REPEATS int64_t /* 0 or more; INT64_MAX for no end */
#define TYPE_OF_RATE double
#define TYPE_OF_FRACTION double
#define TYPE_OF_GROWTH enum growth
#define TYPE_OF_ON_FULL enum on_full

#define OPTION_FIELD(name, rule, initial) TYPE_OF_##rule name;
#define OPTION_DEFAULT(name, rule, initial) .name = (initial),
#define OPTION_NUMBER(name, rule, initial) OPTION_##name,

struct limits {
    LIMIT_OPTIONS(OPTION_FIELD)
};

enum { TASK_OPTIONS(OPTION_NUMBER) };

struct task_settings {
    TASK_OPTIONS(OPTION_FIELD)
    unsigned given; /* a bit for each OPTION_ number; the pool's defaults fill in the rest */
};

#define PLAIN_SETTINGS ((struct task_settings) { TASK_OPTIONS(OPTION_DEFAULT) })

/* What may change while the pool runs. */
struct pool_settings {
    struct limits limits;
    struct task_settings defaults;
    unsigned version; /* shows pool_configure that another change came in between */
};
