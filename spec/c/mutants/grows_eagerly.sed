# The first Java recipe: the queue refuses until the pool is at its maximum.
s/return limits->growth == GROWTH_SPAWN_FIRST;/return true;/
