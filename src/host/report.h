/* --stats */
#pragma once

#include "pool/domain.h"

void report_pools(struct domain *domain);
