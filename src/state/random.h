/* The generator behind math.random: how a task's is seeded, and which modules draw from a script's
 * as they load. It is xoshiro256**, of which any bits are a state. */
#pragma once

#include "os/hash.h"
#include "transfer/transfer_cache.h"

#include <stdbool.h>

struct generator {
    uint64_t words[4];
};

/* NULL if the state has lost it. */
struct generator *generator_find(lua_State *L);

/* Writing its state costs a tenth of math.randomseed. */
static inline void generator_seed(struct generator *generator, uint64_t seed, int64_t index,
                                  int64_t attempt)
{
    uint64_t word = hash_pair(seed + (uint64_t)attempt * GOLDEN_RATIO, (uint64_t)index);
    *generator = (struct generator){{word * GOLDEN_RATIO, word, hash_mix(word), ~word}};
}

/* One that nobody can repeat. */
uint64_t seed_from_entropy(void);

/* Draws the seed of a hand-over, as math.random(0) would. Never 0. */
uint64_t seed_draw(lua_State *L, struct transfer_cache *cache);

/* These take the place of math.randomseed, in a task's state and in a script's. */
void random_install(lua_State *L);
void random_install_in_script(lua_State *L);

/* In a script, as a module begins to load and as it is stored. The second, whose name is at 2, says
 * whether that module has drawn a number that no literal seed of its own had fixed. */
void random_note_load(lua_State *L);
bool random_module_has_drawn(lua_State *L);
