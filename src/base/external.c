#include "base/external.h"

THREAD_LOCAL ptrdiff_t external_unreported;
_Alignas(CACHE_LINE) _Atomic ptrdiff_t external_total;
