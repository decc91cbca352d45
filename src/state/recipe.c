#include "state/recipe.h"

#include "state/state.h"

#include <stdlib.h>

static void destroy(struct keeper *keeper)
{
    recipe_destroy(CONTAINER_OF(keeper, struct recipe, keeper));
}

struct recipe *recipe_create(lua_CFunction open_tidepool, struct setup setup)
{
    struct recipe *recipe = malloc(sizeof *recipe);
    if (recipe) {
        *recipe = (struct recipe){.keeper = {states_idle, states_rest, states_destroy, destroy},
                                  .open_tidepool = open_tidepool,
                                  .setup = setup};
    }
    return recipe;
}

void recipe_destroy(struct recipe *recipe)
{
    parcel_clear(&recipe->init);
    free(recipe);
}

const char *recipe_state_source(const struct recipe *recipe)
{
    if (recipe->reuse_state) {
        return "reused";
    }
    if (!arena_frees_in_bulk) {
        return "new";
    }
    return recipe->init_per_task ? "init_per_task" : "image";
}
