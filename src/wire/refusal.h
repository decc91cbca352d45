/* What arrives in place of something that could not cross to another process. */
#pragma once

#include "value/format.h"

enum refusal {
    REFUSED_NOTHING,
    REFUSED_HANDLE,
    REFUSED_POINTER,
    REFUSED_GONE,
    REFUSED_MANY_FILES,
    REFUSED_IN_SANDBOX,
    REFUSALS
};

/* Unpacking it raises `transfer`. It needs no releasing. */
struct attachment refusal_attachment(enum refusal refusal);

/* REFUSED_NOTHING for any other attachment. */
enum refusal refusal_of(struct attachment attachment);
