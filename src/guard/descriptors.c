#include "guard/commands.h"

#include "base/platform.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_ORIGINALS = 256 };

/* A number may be closed and used again, so what it stood for is kept too. */
static struct original {
    int descriptor;
    dev_t device;
    ino_t inode;
} originals[MAX_ORIGINALS];
static size_t count;

/* When `require` loads us, the script may have opened files already. */
static void strike_off(FILE *stream)
{
    for (size_t i = 0; i < count; i++) {
        if (originals[i].descriptor == fileno(stream)) {
            originals[i] = originals[--count];
        }
    }
}

__attribute__((constructor)) static void note_originals(void)
{
    DIR *folder = opendir("/dev/fd");
    if (!folder) {
        return;
    }
    for (const struct dirent *entry; count < MAX_ORIGINALS && (entry = readdir(folder));) {
        int descriptor = (int)strtol(entry->d_name, NULL, 10);
        struct stat file;
        if (descriptor > STDERR_FILENO && fcntl(descriptor, F_GETFD) == 0 &&
            fstat(descriptor, &file) == 0) {
            originals[count++] = (struct original){descriptor, file.st_dev, file.st_ino};
        }
    }
    closedir(folder);
    platform_each_idle_stream(strike_off);
}

bool descriptor_is_original(int descriptor)
{
    struct stat file;
    for (size_t i = 0; i < count; i++) {
        if (originals[i].descriptor == descriptor) {
            return fstat(descriptor, &file) == 0 && file.st_dev == originals[i].device &&
                   file.st_ino == originals[i].inode;
        }
    }
    return false;
}

int descriptors_first_free(void)
{
    long limit = sysconf(_SC_OPEN_MAX); /* an action cannot name a descriptor beyond it */
    int last = STDERR_FILENO;
    for (size_t i = 0; i < count; i++) {
        int descriptor = originals[i].descriptor;
        last = descriptor > last && descriptor + 2 < limit ? descriptor : last;
    }
    return last + 1;
}
