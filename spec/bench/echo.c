/* `echo COUNT BYTES`: the seconds for sending bytes to another process and back on a socket pair.
 */
#include "c/check.h"
#include "os/clock.h"

#include <sys/socket.h>
#include <sys/wait.h>

static void pass(int socket, char *bytes, size_t size, bool sends_first)
{
    for (int half = 0; half < 2; half++) {
        ssize_t done = (half == 0) == sends_first ? send(socket, bytes, size, 0)
                                                  : recv(socket, bytes, size, MSG_WAITALL);
        CHECK(done == (ssize_t)size);
    }
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    long count = strtol(argv[1], NULL, 10);
    size_t size = strtoul(argv[2], NULL, 10);
    char *bytes = calloc(1, size);
    int ends[2];
    CHECK(bytes && socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    bool is_parent = fork() != 0;
    pass(ends[is_parent], bytes, size, is_parent);
    int64_t began = clock_now();
    for (long i = 0; i < count; i++) {
        pass(ends[is_parent], bytes, size, is_parent);
    }
    if (is_parent) {
        printf("%g\n", span_to_seconds(clock_now() - began) / (double)count);
        wait(NULL);
    }
    free(bytes);
    return EXIT_SUCCESS;
}
