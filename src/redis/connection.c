/* One connection to a server. Sending and receiving are apart, so that a caller can wait for
 * several things at once. After a failure it is closed. */
#include "redis/native.h"

#include "os/broken_pipe.h" /* hiredis writes with write(2) */

#include "os/clock.h"

#include <errno.h>
#include <fcntl.h>
#include <hiredis.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#ifdef TIDEPOOL_TLS
#include <hiredis_ssl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#endif

enum { DEEPEST_REPLY = 8, MOST_WATCHED = 128, SHORT_WAIT = 300000 /* ns */ };

static const char type_name[] = "tidepool.redis.connection";

struct connection {
    redisContext *context; /* NULL once closed */
    redisReply *reply;     /* here while it is converted, which may raise */
};

static void drop_reply(struct connection *connection)
{
    freeReplyObject(connection->reply);
    connection->reply = NULL;
}

static int close_connection(lua_State *L)
{
    struct connection *connection = luaL_checkudata(L, 1, type_name);
    drop_reply(connection);
    redisFree(connection->context);
    connection->context = NULL;
    return 0;
}

/* Closes the connection at index 1, and gives nil and why. */
static int fail(lua_State *L, const char *reason)
{
    const struct connection *connection = lua_touserdata(L, 1);
    lua_pushnil(L);
    lua_pushstring(L, reason                ? reason
                      : connection->context ? connection->context->errstr
                                            : "the connection is closed");
    close_connection(L);
    return 2;
}

/* A server that has too many clients says so and hangs up, perhaps before our first command. */
static int fail_to_send(lua_State *L, int descriptor)
{
    static const char refusal[] = "-ERR max number of clients";
    char start[sizeof refusal] = "";
    bool is_refused =
        recv(descriptor, start, sizeof start - 1, MSG_DONTWAIT) > 0 && strcmp(start, refusal) == 0;
    return fail(L, is_refused ? "ERR max number of clients reached" : NULL);
}

/* (words) */
static int send_command(lua_State *L)
{
    redisContext *context = ((struct connection *)luaL_checkudata(L, 1, type_name))->context;
    size_t count = (size_t)lua_rawlen(L, 2);
    size_t *sizes = lua_newuserdatauv(L, count * (sizeof(size_t) + sizeof(char *)), 0);
    const char **words = (const char **)(sizes + count);
    for (size_t i = 0; i < count; i++) {
        bool is_number = lua_rawgeti(L, 2, (lua_Integer)i + 1) == LUA_TNUMBER;
        words[i] = luaL_checklstring(L, -1, &sizes[i]);
        if (is_number) {
            lua_rawseti(L, 2, (lua_Integer)i + 1); /* keeps its text alive */
        } else {
            lua_pop(L, 1);
        }
    }
    if (!context || redisAppendCommandArgv(context, (int)count, words, sizes) != REDIS_OK) {
        return fail(L, NULL);
    }
    sigset_t previous = broken_pipe_hold();
    int is_done = false;
    while (!is_done && redisBufferWrite(context, &is_done) == REDIS_OK) {
    }
    broken_pipe_release(&previous, !is_done);
    lua_pushboolean(L, true);
    return is_done ? 1 : fail_to_send(L, context->fd);
}

static void push_reply(lua_State *L, const redisReply *reply, int depth)
{
    luaL_checkstack(L, 2, NULL);
    if (reply->type == REDIS_REPLY_INTEGER) {
        lua_pushinteger(L, reply->integer);
    } else if (reply->type == REDIS_REPLY_ARRAY && depth < DEEPEST_REPLY) {
        lua_createtable(L, (int)reply->elements, 0);
        for (size_t i = 0; i < reply->elements; i++) {
            push_reply(L, reply->element[i], depth + 1);
            lua_rawseti(L, -2, (lua_Integer)i + 1);
        }
    } else if (reply->type == REDIS_REPLY_STRING || reply->type == REDIS_REPLY_STATUS ||
               reply->type == REDIS_REPLY_ERROR) {
        lua_pushlstring(L, reply->str, reply->len);
    } else {
        lua_pushboolean(L, false);
    }
}

static int to_milliseconds(lua_Number seconds)
{
    return seconds <= 0 ? 0 : seconds > 1e6 ? 1000000000 : (int)(seconds * 1000 + 0.999);
}

/* Waking an idle processor takes longer than a near server takes to answer. So while waits are
 * short, they begin by yielding instead of sleeping. */
static bool await_readable(struct pollfd *watched, int count, int milliseconds)
{
    static _Thread_local bool was_short;
    int ready = poll(watched, (nfds_t)count, 0);
    if (ready != 0 || milliseconds == 0) {
        return ready > 0;
    }
    int64_t soon = clock_now() + SHORT_WAIT;
    while (was_short && ready == 0 && clock_now() < soon) {
        sched_yield();
        ready = poll(watched, (nfds_t)count, 0);
    }
    ready = ready ? ready : poll(watched, (nfds_t)count, milliseconds);
    was_short = clock_now() < soon + SHORT_WAIT;
    return ready > 0;
}

/* (seconds) */
static int receive_reply(lua_State *L)
{
    struct connection *connection = luaL_checkudata(L, 1, type_name);
    redisContext *context = connection->context;
    int milliseconds = to_milliseconds(luaL_checknumber(L, 2));
    drop_reply(connection);
    while (context && redisGetReplyFromReader(context, (void **)&connection->reply) == REDIS_OK) {
        if (connection->reply) {
            lua_pushstring(L, connection->reply->type == REDIS_REPLY_ERROR ? "error" : "reply");
            push_reply(L, connection->reply, 0);
            drop_reply(connection);
            return 2;
        }
        if (!await_readable(&(struct pollfd){context->fd, POLLIN}, 1, milliseconds)) {
            lua_pushliteral(L, "nothing");
            return 1;
        }
        if (redisBufferRead(context) != REDIS_OK) {
            break;
        }
    }
    return fail(L, NULL);
}

static int descriptor(lua_State *L)
{
    const redisContext *context = ((struct connection *)luaL_checkudata(L, 1, type_name))->context;
    lua_pushinteger(L, context ? context->fd : -1);
    return 1;
}

int connection_await(lua_State *L)
{
    struct pollfd watched[MOST_WATCHED];
    int count = lua_gettop(L) - 1;
    luaL_argcheck(L, count <= MOST_WATCHED, MOST_WATCHED + 2, "too many descriptors");
    for (int i = 0; i < count; i++) {
        watched[i] = (struct pollfd){(int)luaL_optinteger(L, i + 2, -1), POLLIN};
    }
    await_readable(watched, count, to_milliseconds(luaL_checknumber(L, 1)));
    return 0;
}

struct tls_files {
    const char *ca, *cert, *key, *name; /* each may be NULL */
};

#ifdef TIDEPOOL_TLS
/* NULL, or what went wrong. A key's passphrase must not be asked for on a terminal. */
static const char *load_files(SSL_CTX *settings, struct tls_files files)
{
    SSL_CTX_set_default_passwd_cb_userdata(settings, "");
    if (files.ca ? !SSL_CTX_load_verify_locations(settings, files.ca, NULL)
                 : !SSL_CTX_set_default_verify_paths(settings)) {
        return "the file of 'ca' is missing, or holds no certificate in PEM";
    }
    if (files.cert && !SSL_CTX_use_certificate_chain_file(settings, files.cert)) {
        return "the file of 'cert' is missing, or holds no certificate in PEM";
    }
    const char *key = files.key ? files.key : files.cert;
    if (key && !(SSL_CTX_use_PrivateKey_file(settings, key, SSL_FILETYPE_PEM) &&
                 SSL_CTX_check_private_key(settings))) {
        return "the file of 'key' is missing, has a passphrase, or is not the key of 'cert'";
    }
    return NULL;
}
#endif

/* NULL, or what went wrong. */
static const char *start_tls(redisContext *context, const char *host, struct tls_files files)
{
#ifdef TIDEPOOL_TLS
    /* hiredis's own context would not check the certificate's name. */
    SSL_CTX *settings = SSL_CTX_new(TLS_client_method());
    const char *problem = settings ? load_files(settings, files) : NULL;
    SSL *session = settings && !problem ? SSL_new(settings) : NULL;
    SSL_CTX_free(settings);
    if (!session) {
        ERR_clear_error();
        return problem ? problem : "TLS cannot be set up";
    }
    SSL_set_verify(session, SSL_VERIFY_PEER, NULL);
    bool is_named = X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host) ||
                    (SSL_set1_host(session, host) && SSL_set_tlsext_host_name(session, host));
    sigset_t previous = broken_pipe_hold();
    bool has_started = is_named && redisInitiateSSL(context, session) == REDIS_OK;
    broken_pipe_release(&previous, !has_started);
    if (!has_started) {
        SSL_free(session);
    }
    return has_started ? NULL : is_named ? context->errstr : "TLS cannot be set up";
#else
    (void)context;
    (void)host;
    (void)files;
    return "rediss:// needs a hiredis that was built with TLS (hiredis_ssl), and this one was not";
#endif
}

/* (host or path, port or nil, nil or a table of the files for TLS, seconds) */
int connection_open(lua_State *L)
{
    static const luaL_Reg methods[] = {{"send", send_command},     {"receive", receive_reply},
                                       {"descriptor", descriptor}, {"close", close_connection},
                                       {"__gc", close_connection}, {NULL, NULL}};
    const char *host = luaL_checkstring(L, 1);
    int port = (int)luaL_optinteger(L, 2, 0);
    bool uses_tls = lua_toboolean(L, 3);
    int milliseconds = to_milliseconds(luaL_checknumber(L, 4));
    struct timeval limit = {milliseconds / 1000, (suseconds_t)(milliseconds % 1000) * 1000};
    struct tls_files files = {NULL};
    if (uses_tls) {
        lua_getfield(L, 3, "ca");
        lua_getfield(L, 3, "cert");
        lua_getfield(L, 3, "key");
        lua_getfield(L, 3, "name");
        files = (struct tls_files){lua_tostring(L, -4), lua_tostring(L, -3), lua_tostring(L, -2),
                                   lua_tostring(L, -1)};
    }
    struct connection *connection = lua_newuserdatauv(L, sizeof *connection, 0);
    *connection = (struct connection){0};
    if (luaL_newmetatable(L, type_name)) {
        luaL_setfuncs(L, methods, 0);
        lua_pushvalue(L, -1);
        lua_setfield(L, -2, "__index");
    }
    lua_setmetatable(L, -2);
    lua_insert(L, 1);
#ifndef TIDEPOOL_TLS
    if (uses_tls) {
        return fail(L, start_tls(NULL, host, files));
    }
#endif
    redisContext *context = connection->context = port ? redisConnectWithTimeout(host, port, limit)
                                                       : redisConnectUnixWithTimeout(host, limit);
    if (!context || context->err || redisSetTimeout(context, limit) != REDIS_OK) {
        return fail(L, context ? NULL : "not enough memory");
    }
    /* In the place of a closed standard stream, it would get what is printed. */
    int moved = fcntl(context->fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (moved < 0) {
        return fail(L, strerror(errno));
    }
    close(context->fd);
    context->fd = moved;
    const char *problem =
        uses_tls ? start_tls(context, files.name ? files.name : host, files) : NULL;
    lua_pushvalue(L, 1);
    return problem ? fail(L, problem) : 1;
}
