/* Gives bytes to what reads from a worker process, and then unpacks whatever it has accepted.
 * Nothing may crash, leak or hang. Shared by the fuzzer and by its seeded twin in parts.c. */
#pragma once

#include "api/api.h"
#include "bind/bind.h"
#include "c/check.h"
#include "process/parent_side.h"
#include "shared/frozen.h"
#include "transfer/format.h"

#include <lualib.h>
#include <sys/socket.h>

static const char *const samples[] = {
    "local t = { 1, 2.5, 'x', ('y'):rep(70), true, 1 << 40, a = {}, ... } t.t, t[t] = t, t.a "
    "return t",
    "local t = {} for i = 1, 50 do t = { t, key = i, [('k'):rep(70)] = 'value' } end return t",
    "local n, C = 0, { __len = rawlen } local function f() n = n + 1 end\n"
    "return { f, function() return n, f, print end, setmetatable({}, C), string.rep, C,\n"
    "  setmetatable({}, { __transfer = function() return function(x) return x end, { 1 } end }) }"};
enum { PLAIN_SAMPLES = 2, SAMPLE_COUNT = 3 };

static struct parcel sample_parcels[SAMPLE_COUNT];
static struct buffer sample_objects; /* a leak check misses an unaligned pointer in a parcel */
static struct buffer sample_stream;  /* what a sandboxed worker might send in one task */
static struct backend *model_backend;
static size_t accepted_count;

static int pack_samples(lua_State *L)
{
    for (int i = 0; i < SAMPLE_COUNT; i++) {
        CHECK(luaL_loadstring(L, samples[i]) == LUA_OK);
        lua_pushcfunction(L, shared_share);
        CHECK(luaL_dostring(L, "return { 1, { 'shared' } }") == LUA_OK);
        lua_call(L, 1, 1);
        lua_call(L, 1, 1);
        parcel_pack(L, 1, &(struct sending){"value", "sent"}, &sample_parcels[i]);
        for (uint32_t at = 0; at < sample_parcels[i].attachments; at++) {
            void *object = parcel_attachment(&sample_parcels[i], at).object;
            buffer_append(&sample_objects, &object, sizeof object);
        }
    }
    return 0;
}

static void put_numbers(struct frame *frame, const uint64_t *numbers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        frame_put(frame, numbers[i]);
    }
}
#define PUT(frame, ...)                                                                            \
    put_numbers(frame, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / 8)

static void add_to_stream(struct codec *codec, struct frame *frame)
{
    uint64_t header[] = {frame->control.size, 0};
    CHECK(!frame->problem && frame->segments.size == 0);
    buffer_append(&sample_stream, header, sizeof header);
    buffer_append(&sample_stream, frame->control.data, frame->control.size);
    frame_free(frame);
    codec_end_frame(codec, true);
}

static struct known_object *never_publish(struct attachment it)
{
    (void)it;
    return NULL;
}

static void write_sample_stream(void)
{
    struct codec codec;
    struct frame frame;
    struct key key = key_of(KEY_STRING, "key", 3);
    codec_init(&codec, &bind_wire_types, TRUST_CODE);
    codec.publish = never_publish;
    codec.objects.last_number = FIRST_WORKER_NUMBER;
    frame_init(&frame);
    const uint64_t requests[][6] = {{REQUEST_NEW_CHANNEL, 0, 9},
                                    {REQUEST_NEW_STORE},
                                    {REQUEST_SEND, 0, 1},
                                    {REQUEST_SET, 0, 2, ANY_VERSION, true},
                                    {REQUEST_GET, 0, 2},
                                    {REQUEST_ADD, 0, 2},
                                    {REQUEST_SNAPSHOT, 0, 2},
                                    {REQUEST_RECEIVE, 0, 1, 1},
                                    {REQUEST_CLOSE, 0, 1, 1},
                                    {REQUEST_ERROR, 1, 2, 1},
                                    {REQUEST_DONE}};
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        uint64_t kind = requests[i][0];
        bool has_key = kind == REQUEST_SET || kind == REQUEST_GET || kind == REQUEST_ADD;
        put_numbers(&frame, requests[i],
                    kind == REQUEST_SET     ? 5
                    : has_key               ? 3
                    : kind == REQUEST_DONE  ? 4
                    : kind == REQUEST_SEND  ? 5
                    : kind == REQUEST_CLOSE ? 4
                                            : 6);
        if (has_key) {
            codec_put_key(&frame, &key);
            codec_put_number(&frame,
                             (struct number){kind == REQUEST_SET ? NUMBER_NOT : NUMBER_INTEGER});
        }
        if (kind == REQUEST_SEND || kind == REQUEST_SET || kind == REQUEST_CLOSE ||
            kind == REQUEST_DONE) {
            codec_put_parcel(&codec, &frame, &sample_parcels[0]);
        }
        PUT(&frame, 0, 0, 0, 0, 0, 0);
        add_to_stream(&codec, &frame);
        if (kind == REQUEST_RECEIVE) {
            add_to_stream(&codec, &frame); /* the receipt */
        }
    }
    codec_free(&codec);
}

static void prepare_model(void)
{
    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    luaL_requiref(L, "tidepool", luaopen_tidepool, false);
    lua_pushcfunction(L, pack_samples);
    CHECK(lua_pcall(L, 0, 0, 0) == LUA_OK);
    lua_close(L);
    write_sample_stream();
    model_backend = backend_create(&(struct host_config){luaopen_tidepool});
}

/* In a state with no libraries, so that a name reaches nothing. */
static void unpack_accepted(const struct parcel *parcel)
{
    lua_State *L = luaL_newstate();
    parcel_try_unpack(L, parcel, 0);
    lua_close(L);
    values_free(values_read(parcel, true));
    accepted_count++;
}

/* Each three bytes say where to write what. */
static void mutate(struct buffer *bytes, const uint8_t *data, size_t size)
{
    for (size_t at = 0; at + 3 <= size && bytes->size > 0; at += 3) {
        bytes->data[(data[at] | (size_t)data[at + 1] << 8) % bytes->size] = (char)data[at + 2];
    }
}

static void try_parcel(const struct parcel *sample, struct buffer *bytes, enum trust trust)
{
    for (uint32_t i = 0; i < sample->attachments; i++) {
        struct attachment borrowed = parcel_attachment(sample, i);
        buffer_append(bytes, &borrowed, sizeof borrowed);
    }
    struct parcel parcel = {0};
    CHECK(parcel_seal(&parcel, bytes, 1, sample->attachments));
    if (!parcel_check(&parcel, trust)) {
        unpack_accepted(&parcel);
    }
    parcel.attachments = 0;
    parcel_clear(&parcel);
}

static void try_stream(struct buffer *bytes)
{
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(write(ends[1], bytes->data, bytes->size) == (ssize_t)bytes->size);
    shutdown(ends[1], SHUT_WR);
    struct child child = {.backend = model_backend, .link = {ends[0], -1, 1, 1 << 20}};
    struct job job = {0};
    struct frame frame;
    codec_init(&child.codec, &bind_wire_types, TRUST_PLAIN_DATA);
    static struct child_notes notes;
    child.notes = &(struct region){.bytes = (char *)&notes};
    frame_init(&frame);
    for (bool goes_on = true; goes_on && link_receive(&child.link, &frame) == LINK_OK;
         frame_free(&frame)) {
        enum request kind = request_open(&child, &frame);
        goes_on = kind != REQUEST_DONE && request_serve(&child, kind, &frame) == LINK_OK;
        if (kind == REQUEST_DONE && (report_take(&child, &frame, &job), !frame.problem)) {
            unpack_accepted(job.failure ? &job.failure->value : &job.results);
        }
    }
    frame_free(&frame);
    job_clear(&job);
    link_close(&child.link);
    codec_free(&child.codec);
    close(ends[1]);
    buffer_free(bytes);
}

/* The first byte chooses a sample, or the stream, and whether the rest changes or replaces it. */
static void wire_model_run(const uint8_t *data, size_t size)
{
    if (!model_backend) {
        prepare_model();
    }
    size_t choice = data[0] % (SAMPLE_COUNT + 1);
    const struct parcel *sample = choice < SAMPLE_COUNT ? &sample_parcels[choice] : NULL;
    struct buffer bytes = {0};
    if (data[0] >= 0xC0 && size > 1) {
        buffer_append(&bytes, data + 1, size - 1);
    } else {
        const char *start = sample ? parcel_bytes(sample) : sample_stream.data;
        buffer_append(&bytes, start,
                      sample ? (size_t)(parcel_values_end(sample) - start) : sample_stream.size);
        mutate(&bytes, data + 1, size - 1);
    }
    if (sample) {
        try_parcel(sample, &bytes,
                   choice < PLAIN_SAMPLES && data[0] & 4 ? TRUST_PLAIN_DATA : TRUST_CODE);
    } else {
        try_stream(&bytes);
    }
}
