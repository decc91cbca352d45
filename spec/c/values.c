/* Tables between C and Lua. */
#include "c/lua_api.h"

#include <math.h>

#define TEXT(text)                                                                                 \
    {                                                                                              \
        TIDEPOOL_C_STRING, .string = (text)                                                        \
    }
#define LIST(array)                                                                                \
    {                                                                                              \
        TIDEPOOL_LIST, .items = (array), .length = COUNT_OF(array)                                 \
    }

static const tidepool_value *results_of(tidepool_task *task, size_t count)
{
    const tidepool_value *results;
    size_t found;
    OK(tidepool_wait(task, PATIENCE));
    OK(tidepool_get_results(task, &results, &found));
    CHECK(found == count);
    return results;
}

static void carry_tables_on(tidepool_isolation isolation)
{
    tidepool_options options = defaults();
    options.isolation = isolation;
    tidepool_pool *pool = create(options);
    const tidepool_value path[] = {{TIDEPOOL_INTEGER, .integer = 3},
                                   {TIDEPOOL_NUMBER, .number = 4}};
    const tidepool_field fields[] = {
        {TEXT("name"), {TIDEPOOL_STRING, .string = "a\0é", .length = 4}},
        {TEXT("path"), LIST(path)},
        {TEXT("absent"), {TIDEPOOL_NIL}},
        {{TIDEPOOL_BOOLEAN, .boolean = true}, {TIDEPOOL_LIST}}};
    tidepool_value unit = {TIDEPOOL_TABLE, .fields = fields, .length = COUNT_OF(fields)};
    tidepool_task *task;
    OK(tidepool_submit_source(pool,
                              "local unit = ... assert(next(unit[true]) == nil) "
                              "table.insert(unit.path, math.type(unit.path[2])) unit.act = print "
                              "return setmetatable(unit, { __index = { kind = 1 } }), unit.path",
                              &unit, 1, NULL, &task));
    const tidepool_value *results = results_of(task, 2);
    OK(tidepool_destroy(pool));
    CHECK(results[0].type == TIDEPOOL_TABLE && results[0].length == 4);
    const tidepool_value *name = tidepool_get_field(results, "name");
    const tidepool_value *longer = tidepool_get_field(results, "path");
    CHECK(name->length == 4 && memcmp(name->string, "a\0é", 5) == 0);
    CHECK(longer->type == TIDEPOOL_LIST && longer->length == 3 && longer->items[0].integer == 3);
    CHECK(strcmp(longer->items[2].string, "float") == 0 && results[1].items == longer->items);
    CHECK(tidepool_get_field(results, "act")->type == TIDEPOOL_OTHER);
    CHECK(tidepool_get_field(results, "kind")->type == TIDEPOOL_NIL);
    CHECK(tidepool_get_field(longer, "name")->type == TIDEPOOL_NIL);
    CHECK(tidepool_get_field(&unit, "path")->items == path);
    CHECK(tidepool_results(task, NULL)->type == TIDEPOOL_OTHER);
    tidepool_release(task);
}

static void carries_tables_there_and_back(void)
{
    carry_tables_on(TIDEPOOL_STATE);
    carry_tables_on(TIDEPOOL_PROCESS);
}

static void tells_lists_from_other_tables(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task =
        run_source(pool, "local backwards, long = {}, {} for i = 9, 1, -1 do backwards[i] = -i end "
                         "for i = 1, 100000 do long[i] = { id = i } end "
                         "return {}, backwards, { 1, nil, 3 }, { 1, x = 2 }, { [0] = 0 }, long");
    const tidepool_value *results = results_of(task, 6);
    CHECK(results[0].type == TIDEPOOL_LIST && results[0].length == 0);
    CHECK(results[1].type == TIDEPOOL_LIST && results[1].length == 9);
    CHECK(results[1].items[0].integer == -1 && results[1].items[8].integer == -9);
    CHECK(results[2].type == TIDEPOOL_TABLE && results[2].length == 2);
    CHECK(results[3].type == TIDEPOOL_TABLE && results[3].length == 2);
    CHECK(results[4].type == TIDEPOOL_TABLE && results[4].fields->key.integer == 0);
    CHECK(results[5].length == 100000);
    CHECK(tidepool_get_field(&results[5].items[99999], "id")->integer == 100000);
    tidepool_release(task);

    task = run_source(pool, "error 'no'");
    CHECK(tidepool_wait(task, PATIENCE) == TIDEPOOL_ERROR);
    CHECK(tidepool_get_results(task, &results, NULL) == TIDEPOOL_ERROR && !results);
    tidepool_release(task);
    OK(tidepool_submit(pool, nothing, NULL, NULL, &task));
    INVALID(tidepool_get_results(task, &results, NULL));
    OK(finish(task));
    OK(tidepool_destroy(pool));
}

static size_t count_values(const tidepool_value *value)
{
    size_t count = 1;
    for (size_t i = 0; value->type == TIDEPOOL_LIST && i < value->length; i++) {
        count += count_values(&value->items[i]);
    }
    return count;
}

static void cuts_what_no_walk_would_finish(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task =
        run_source(pool, "local circle, deep, doubled = {}, {}, {} circle[1] = { circle } "
                         "for _ = 1, 10000 do deep = { deep } end "
                         "for _ = 1, 100 do doubled = { doubled, doubled } end "
                         "return circle, deep, doubled");
    const tidepool_value *results = results_of(task, 3);
    CHECK(results[0].items[0].items[0].type == TIDEPOOL_OTHER);
    CHECK(count_values(&results[1]) == 200 + 1);
    CHECK(count_values(&results[2]) > 5000000 && count_values(&results[2]) < 10001000);
    tidepool_release(task);
    OK(tidepool_destroy(pool));
}

static void check_refused(tidepool_pool *pool, tidepool_value value, const char *part)
{
    INVALID(tidepool_submit_source(pool, "", &value, 1, NULL, NULL));
    CHECK(contains(tidepool_detail(), part));
}

static void refuses_values_that_cannot_be(void)
{
    tidepool_pool *pool = create_single();
    tidepool_value circle[2] = {LIST(circle), LIST(circle)};
    tidepool_value other[] = {{TIDEPOOL_OTHER}};
    tidepool_field field = {{TIDEPOOL_NUMBER, .number = NAN}, TEXT("")};
    check_refused(pool, circle[0], "holds itself");
    check_refused(pool, (tidepool_value)LIST(other), "cannot be passed");
    check_refused(pool, (tidepool_value){TIDEPOOL_LIST, .length = 1}, "NULL");
    check_refused(pool, (tidepool_value){TIDEPOOL_CHANNEL}, "NULL");
    check_refused(pool, (tidepool_value){TIDEPOOL_TABLE, .fields = &field, .length = 1}, "NaN");
    CHECK(stats_of(pool).submitted == 0);
    OK(tidepool_destroy(pool));
}

static bool push_scalar(lua_State *L, const tidepool_value *value)
{
    switch (value->type) {
    case TIDEPOOL_BOOLEAN:
        lua_pushboolean(L, value->boolean);
        return true;
    case TIDEPOOL_INTEGER:
        lua_pushinteger(L, value->integer);
        return true;
    case TIDEPOOL_NUMBER:
        lua_pushnumber(L, value->number);
        return true;
    case TIDEPOOL_STRING:
        lua_pushlstring(L, value->string, value->length);
        return true;
    default:
        return false;
    }
}

static long steps_left, tables_compared;

/* With the original, which it pops. */
static void compare(lua_State *L, const tidepool_value *value)
{
    CHECK(lua_checkstack(L, 4));
    if (push_scalar(L, value)) {
        CHECK(lua_rawequal(L, -1, -2) && lua_isinteger(L, -1) == lua_isinteger(L, -2));
        lua_pop(L, 1);
    } else if (value->type == TIDEPOOL_OTHER) {
        lua_getglobal(L, "may_be_cut");
        lua_pushvalue(L, -2);
        lua_call(L, 1, 1);
        CHECK(lua_toboolean(L, -1));
        lua_pop(L, 1);
    } else {
        size_t length = 0;
        CHECK(lua_istable(L, -1));
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
            length++;
        }
        CHECK(length == value->length);
        tables_compared++;
        for (size_t i = 0; i < length && steps_left-- > 0; i++) {
            if (value->type == TIDEPOOL_LIST) {
                lua_rawgeti(L, -1, (lua_Integer)i + 1);
                compare(L, &value->items[i]);
            } else if (push_scalar(L, &value->fields[i].key)) {
                lua_rawget(L, -2);
                compare(L, &value->fields[i].value);
            }
        }
    }
    lua_pop(L, 1);
}

static void reads_random_graphs_as_lua_has_them(void)
{
    lua_State *L = open_state();
    tidepool_channel *channel;
    run(L, "local graphs, sizes = dofile 'spec/fixtures/graphs.lua'\n"
           "local function reach(from, seen, count)\n"
           "  for key, value in next, from do for _, part in ipairs { key, value } do\n"
           "    if type(part) == 'table' and not seen[part] then\n"
           "      seen[part] = true count = reach(part, seen, count + 1) end end end\n"
           "  return count end\n"
           "function may_be_cut(value)\n"
           "  if type(value) == 'function' or sizes >= 200 then return true end\n"
           "  local seen = {} reach(value, seen, 0) return seen[value] end\n"
           "channel = tidepool.channel()\n"
           "function send(seed) local graph = graphs.make(seed)\n"
           "  sizes = reach(graph, {}, 0) channel:send(graph) return graph end\n"
           "return channel");
    OK(tidepool_take_channel(L, -1, &channel));
    for (int seed = 1; seed <= 300; seed++) {
        tidepool_value *value;
        lua_getglobal(L, "send");
        lua_pushinteger(L, seed);
        lua_call(L, 1, 1);
        OK(tidepool_channel_receive(channel, &value, 0));
        steps_left = 2000;
        compare(L, value);
        tidepool_value_free(value);
    }
    CHECK(tables_compared > 10000);
    tidepool_channel_release(channel);
    lua_close(L);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(carries_tables_there_and_back), TEST(tells_lists_from_other_tables),
        TEST(cuts_what_no_walk_would_finish), TEST(refuses_values_that_cannot_be),
        TEST(reads_random_graphs_as_lua_has_them)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
