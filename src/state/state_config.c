#include "state/state_config.h"

#include "state/arena.h"
#include "transfer/description.h"

void state_config_init(struct state_config *config, const struct host_config *host)
{
    static atomic_uint_fast64_t created;
    *config = (struct state_config){*host, ++created};
}

void state_config_clear(struct state_config *config)
{
    parcel_clear(&config->init);
    buffer_free(&config->loads.verdicts);
    description_release(config->package);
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
