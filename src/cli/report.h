/* --stats */
#pragma once

#include "monitor/group.h"

void report_pools(struct pool_group *group);
