/* What a pool answers to a submit. */
#pragma once

enum admission {
    ADMITTED,
    REFUSED_SHUT_DOWN,
    REFUSED_FULL,
    REFUSED_NO_THREAD,
    REFUSED_NO_MEMORY,
    REFUSED_INHERITED,
    ADMISSION_STOPPED,  /* as WAIT_STOPPED */
    ADMISSION_SIGNALLED /* as WAIT_SIGNALLED */
};

const char *admission_reason(enum admission admission);
