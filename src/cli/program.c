/* The command as a program of its own. */
#include "cli/cli.h"

int main(int count, char **words)
{
    return command_main(count, words, NULL);
}
