/* A poll server on loopback. A client sends a line of Lua, which runs in a sandbox with the host
 * function hits(), and gets a line back. A handler that loops forever delays nobody else.
 *
 *     server [port [seconds for a handler]]     prints its port; the line "quit" ends it */
#include <arpa/inet.h>
#include <lauxlib.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <tidepool.h>
#include <unistd.h>

enum { LISTENER, INBOX, FIRST_CLIENT, SLOTS = 64 };

struct client {
    int socket;
    size_t length;
    char line[1024];
};

static struct pollfd polled[SLOTS];
static struct client clients[SLOTS]; /* a free one has socket 0 */
static tidepool_pool *pool;
static tidepool_inbox *inbox;

/* Runs on many workers at once. */
static int hits(lua_State *L)
{
    static atomic_int count;
    lua_pushinteger(L, ++count);
    return 1;
}

static void set_up(lua_State *L, void *unused)
{
    (void)unused;
    lua_register(L, "hits", hits);
}

static void answer(struct client *client, const char *text)
{
    char line[512];
    int length = snprintf(line, sizeof line, "%.500s\n", text);
    send(client->socket, line, (size_t)length, MSG_NOSIGNAL | MSG_DONTWAIT);
    close(client->socket);
    *client = (struct client){0};
}

static void start_handler(struct client *client)
{
    tidepool_task_options options;
    tidepool_task *task;
    tidepool_value line = {.type = TIDEPOOL_C_STRING, .string = client->line};
    tidepool_task_options_init(pool, &options, sizeof options);
    options.data = client;
    tidepool_status status = tidepool_submit_source(
        pool, "return tostring((assert(load(..., '=request'))()))", &line, 1, &options, &task);
    if (status == TIDEPOOL_OK && (status = tidepool_inbox_add(inbox, task)) != TIDEPOOL_OK) {
        tidepool_cancel(task);
    }
    tidepool_release(task);
    if (status != TIDEPOOL_OK) {
        answer(client, tidepool_strerror(status));
    }
}

static void finish_handlers(void)
{
    for (tidepool_task *task; (task = tidepool_inbox_take(inbox)); tidepool_release(task)) {
        const tidepool_value *result = tidepool_results(task, NULL);
        const char *text = result && result->type == TIDEPOOL_STRING ? result->string : "no text";
        answer(tidepool_task_data(task), result ? text : tidepool_message(task));
    }
}

static void accept_client(void)
{
    int socket = accept(polled[LISTENER].fd, NULL, NULL);
    for (int slot = FIRST_CLIENT; socket >= 0 && slot < SLOTS; slot++) {
        if (clients[slot].socket == 0) {
            clients[slot].socket = polled[slot].fd = socket;
            return;
        }
    }
    close(socket);
}

/* False when the server is to stop. */
static bool read_request(int slot)
{
    struct client *client = &clients[slot];
    ssize_t count = read(client->socket, client->line + client->length,
                         sizeof client->line - 1 - client->length);
    client->length += count > 0 ? (size_t)count : 0;
    bool is_whole = strchr(client->line, '\n') != NULL;
    if (count > 0 && !is_whole) {
        return true;
    }
    polled[slot].fd = -1;
    client->line[strcspn(client->line, "\r\n")] = '\0';
    bool quits = strcmp(client->line, "quit") == 0;
    if (is_whole && !quits) {
        start_handler(client);
    } else {
        answer(client, quits ? "bye" : "send one line of at most 1,000 bytes");
    }
    return !quits;
}

static int listen_on(uint16_t port)
{
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, size) || listen(listener, SLOTS) ||
        getsockname(listener, (struct sockaddr *)&address, &size)) {
        perror("listen");
        exit(EXIT_FAILURE);
    }
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);
    return listener;
}

int main(int argc, char **argv)
{
    tidepool_options options;
    tidepool_options_init(&options, sizeof options);
    options.max_workers = 8;
    options.sandbox = true;
    options.setup = set_up;
    options.memory_limit = 16 << 20;
    options.timeout = argc > 2 ? strtod(argv[2], NULL) : 1;
    if (tidepool_create(&pool, &options) != TIDEPOOL_OK ||
        tidepool_inbox_create(&inbox) != TIDEPOOL_OK) {
        fprintf(stderr, "%s\n", tidepool_detail());
        return EXIT_FAILURE;
    }
    for (int slot = 0; slot < SLOTS; slot++) {
        polled[slot] = (struct pollfd){.fd = -1, .events = POLLIN};
    }
    polled[LISTENER].fd = listen_on(argc > 1 ? (uint16_t)strtol(argv[1], NULL, 10) : 0);
    polled[INBOX].fd = tidepool_inbox_fd(inbox);

    for (bool serving = true; serving && poll(polled, SLOTS, -1) > 0;) {
        finish_handlers();
        for (int slot = FIRST_CLIENT; slot < SLOTS; slot++) {
            serving = serving && (!polled[slot].revents || read_request(slot));
        }
        if (polled[LISTENER].revents) {
            accept_client();
        }
    }
    tidepool_shutdown(pool, true);
    tidepool_destroy(pool);
    finish_handlers();
    tidepool_inbox_destroy(inbox);
    return EXIT_SUCCESS;
}
