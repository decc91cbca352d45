/* The smallest embedding: cc minimal.c $(pkg-config --cflags --libs tidepool) */
#include <stdio.h>
#include <tidepool.h>

int main(void)
{
    tidepool_pool *pool;
    tidepool_task *task;
    tidepool_value name = {.type = TIDEPOOL_C_STRING, .string = "world"};
    if (tidepool_create(&pool, NULL) != TIDEPOOL_OK) {
        return 1;
    }
    tidepool_status status =
        tidepool_submit_source(pool, "return 'hello, ' .. ...", &name, 1, NULL, &task);
    if (status == TIDEPOOL_OK) {
        status = tidepool_wait(task, TIDEPOOL_FOREVER);
        puts(status == TIDEPOOL_OK ? tidepool_results(task, NULL)->string : tidepool_message(task));
        tidepool_release(task);
    }
    tidepool_destroy(pool);
    return status != TIDEPOOL_OK;
}
