/* What the platform files share among themselves. */
#pragma once

#include "os/platform.h"

#if defined(__GLIBC__) && !defined(TIDEPOOL_POSIX)
#define GLIBC_MINOR __GLIBC_MINOR__
#else
#define GLIBC_MINOR 0
#endif

enum { USUAL_MAIN_STACK = 8 << 20 };

/* platform.c */
int above_standard_streams(int descriptor);
int descriptors_end(void); /* none is likely to be open from there on, even in a moment */

/* platform_linux.c or platform_posix.c. NULL and -1 say that the system cannot. */
void *with_huge_pages(void *pages, size_t size);
void *move_pages(void *pages, size_t old_size, size_t new_size);
bool open_pipe(int ends[2]);
bool open_socket_pair(int ends[2]);
void await_hang_up(int socket); /* may return early */
int open_process(pid_t id);
void ask_to_die_with_parent(void);

/* platform_libc.c */
size_t free_heap_bytes(void); /* 0 if malloc does not tell */
void use_one_heap(void);
