#include "vm/state_config.h"

#include "base/process.h"
#include "guard/arena.h"

enum { MOST_VERDICTS = 256 };

bool state_config_init(struct state_config *config, const struct host_config *host)
{
    static atomic_uint_fast64_t created;
    *config = (struct state_config){*host, ++created};
    config->host.left_behind =
        host->left_behind ? left_behind_retain(host->left_behind) : left_behind_create();
    return config->host.left_behind != NULL;
}

void state_config_clear(struct state_config *config)
{
    parcel_clear(&config->init);
    buffer_free(&config->verdicts);
    left_behind_release(config->host.left_behind);
}

const char *state_config_source(const struct state_config *config)
{
    if (config->reuse_state) {
        return "reused";
    }
    if (!arena_frees_in_bulk) {
        return "new";
    }
    return config->init_per_task ? "init_per_task" : "image";
}

void state_config_add_verdict(struct state_config *config, const struct verdict *verdict)
{
    process_lock(LOCK_VERDICTS);
    const struct verdict *all = (const void *)config->verdicts.data;
    size_t count = config->verdicts.size / sizeof *all;
    size_t i = 0;
    while (i < count && strcmp(all[i].module, verdict->module) != 0) {
        i++;
    }
    if (i == count && count < MOST_VERDICTS) {
        buffer_append(&config->verdicts, verdict, sizeof *verdict);
    }
    process_unlock(LOCK_VERDICTS);
}

bool state_config_verdict(struct state_config *config, size_t index, struct verdict *verdict)
{
    process_lock(LOCK_VERDICTS);
    bool exists = index < config->verdicts.size / sizeof *verdict;
    if (exists) {
        memcpy(verdict, config->verdicts.data + index * sizeof *verdict, sizeof *verdict);
    }
    process_unlock(LOCK_VERDICTS);
    return exists;
}
