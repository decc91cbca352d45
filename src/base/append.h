/* Files that several tasks append to. stdio writes a line whole only if that fits its buffer, and
 * glibc takes a size only together with the memory. */
#pragma once

#include <stdio.h>

enum { LONGEST_WHOLE_LINE = 1 << 20 };

/* For a file that nothing has been written to. It must then be closed by append_close. */
void append_by_lines(FILE *file);
int append_close(FILE *file); /* fclose, for any file */
