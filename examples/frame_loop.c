/* A game's loop. It hands each unit to a job that a script defines, and picks up the answers in a
 * later frame, so that no frame ever waits for Lua. Run it from the folder of `units.lua`, or put
 * that on LUA_PATH. */
#include <inttypes.h>
#include <stdio.h>
#include <tidepool.h>
#include <time.h>

enum { UNITS = 3 };

struct unit {
    const char *name;
    int64_t x, y;
    bool is_planning, is_finished;
};

static tidepool_value text(const char *string)
{
    return (tidepool_value){.type = TIDEPOOL_C_STRING, .string = string};
}

static tidepool_value integer(int64_t number)
{
    return (tidepool_value){.type = TIDEPOOL_INTEGER, .integer = number};
}

/* The table is copied, so it may live on the stack. */
static bool ask_for_plan(tidepool_pool *pool, tidepool_inbox *inbox, struct unit *unit)
{
    tidepool_value place[] = {integer(unit->x), integer(unit->y)};
    tidepool_field fields[] = {
        {text("name"), text(unit->name)},
        {text("place"), {.type = TIDEPOOL_LIST, .items = place, .length = 2}}};
    tidepool_value table = {.type = TIDEPOOL_TABLE, .fields = fields, .length = 2};
    tidepool_task_options options;
    tidepool_task_options_init(pool, &options, sizeof options);
    options.data = unit;
    tidepool_task *task;
    unit->is_planning =
        tidepool_submit_call(pool, "units", "plan", &table, 1, &options, &task) == TIDEPOOL_OK &&
        tidepool_inbox_add(inbox, task) == TIDEPOOL_OK;
    tidepool_release(task);
    return unit->is_planning;
}

static void follow_plan(struct unit *unit, tidepool_task *task)
{
    const tidepool_value *plan;
    size_t count;
    unit->is_planning = false;
    unit->is_finished = true;
    if (tidepool_get_results(task, &plan, &count) != TIDEPOOL_OK || count == 0) {
        const char *message = tidepool_message(task);
        printf("%s gives up: %s\n", unit->name, message ? message : "it got no plan");
        return;
    }
    const tidepool_value *step = tidepool_get_field(plan, "step");
    if (step->type == TIDEPOOL_LIST && step->length == 2 &&
        step->items[0].type == TIDEPOOL_INTEGER && step->items[1].type == TIDEPOOL_INTEGER) {
        unit->x += step->items[0].integer;
        unit->y += step->items[1].integer;
        unit->is_finished = false;
    } else {
        printf("%s rests at %" PRId64 ", %" PRId64 "\n", unit->name, unit->x, unit->y);
    }
}

int main(void)
{
    struct unit units[UNITS] = {{"scout", 0, 0}, {"knight", 9, 2}, {"dreamer", 1, 1}};
    tidepool_options options;
    tidepool_options_init(&options, sizeof options);
    options.max_workers = UNITS;
    options.timeout = 1;
    tidepool_pool *pool;
    tidepool_inbox *inbox;
    if (tidepool_create(&pool, &options) != TIDEPOOL_OK ||
        tidepool_inbox_create(&inbox) != TIDEPOOL_OK) {
        fprintf(stderr, "%s\n", tidepool_detail());
        return 1;
    }
    for (bool goes_on = true; goes_on;) {
        for (tidepool_task *task; (task = tidepool_inbox_take(inbox)); tidepool_release(task)) {
            follow_plan(tidepool_task_data(task), task);
        }
        goes_on = false;
        for (struct unit *unit = units; unit < units + UNITS; unit++) {
            goes_on |= unit->is_planning || (!unit->is_finished && ask_for_plan(pool, inbox, unit));
        }
        nanosleep(&(struct timespec){.tv_nsec = 16000000}, NULL); /* in place of drawing */
    }
    tidepool_inbox_destroy(inbox);
    tidepool_destroy(pool);
}
