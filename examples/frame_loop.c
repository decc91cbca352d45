/* A game's loop. Its scripts lie in memory, as in an archive. Tasks move the units in a buffer that
 * they share with the game, and each frame picks up those that have finished, so no frame ever
 * waits for Lua. Halfway through, a script is replaced while the game runs. */
#include <lauxlib.h>
#include <lualib.h>
#include <string.h>
#include <tidepool.h>
#include <time.h>

enum { UNITS = 3 };

#define CAMP_AT(x, y) "return { x = " #x ", y = " #y " }"

static struct script {
    const char *name, *text;
} archive[] = {
    {"camp", CAMP_AT(5, 4)},
    {"units",
     "local camp, units = require 'camp', {}\n"
     "function units.move(name, places, slot)\n"
     "  while name == 'dreamer' do end -- a fault in a script, which the pool's timeout ends\n"
     "  local x, y = towards(places[slot], camp.x), towards(places[slot + 1], camp.y)\n"
     "  places:write(slot, { x, y })\n"
     "  return x == camp.x and y == camp.y\n"
     "end\n"
     "return units"},
    {"game", "local pool, game = require('tidepool').new { max_workers = 3, timeout = 1 }, {}\n"
             "function game.start(...) return pool:submit(require('units').move, ...) end\n"
             "function game.reload() package.loaded.camp, package.loaded.units = nil, nil end\n"
             "return game"}};

struct unit {
    const char *name;
    tidepool_task *task; /* while it has one; only then may its place in the buffer change */
    enum { WALKING, RESTING, LOST } state;
};

struct game {
    lua_State *L;           /* with the module "game" at 1 */
    tidepool_array *places; /* x and y of each unit */
    tidepool_inbox *inbox;
    struct unit units[UNITS];
};

/* One of the engine's functions. It touches nothing of the game's, so any thread may call it. */
static int towards(lua_State *L)
{
    lua_Integer from = luaL_checkinteger(L, 1);
    lua_Integer to = luaL_checkinteger(L, 2);
    lua_pushinteger(L, from + (from < to) - (from > to));
    return 1;
}

/* C functions do not travel, so each task's state gets them here. */
static void setup(lua_State *L, void *data)
{
    (void)data;
    lua_register(L, "towards", towards);
}

/* Tasks get the modules that this has found for the game's own state. */
static int search_archive(lua_State *L)
{
    const char *name = luaL_checkstring(L, 1);
    for (const struct script *script = archive; script < archive + sizeof archive / sizeof *archive;
         script++) {
        if (strcmp(script->name, name) == 0) {
            const char *chunk_name = lua_pushfstring(L, "=%s", name);
            return luaL_loadbuffer(L, script->text, strlen(script->text), chunk_name) == LUA_OK
                       ? 1
                       : lua_error(L);
        }
    }
    lua_pushfstring(L, "no script '%s' in the archive", name);
    return 1;
}

static void start_move(struct game *game, int index)
{
    lua_State *L = game->L;
    struct unit *unit = &game->units[index];
    lua_getfield(L, 1, "start");
    lua_pushstring(L, unit->name);
    tidepool_push_array(L, game->places);
    lua_pushinteger(L, 2 * index + 1);
    lua_call(L, 3, 1);
    if (tidepool_take_future(L, -1, &unit->task) != TIDEPOOL_OK ||
        tidepool_inbox_add(game->inbox, unit->task) != TIDEPOOL_OK) {
        luaL_error(L, "%s", tidepool_detail());
    }
    lua_pop(L, 1);
}

static void finish_move(struct game *game, tidepool_task *task)
{
    struct unit *unit = game->units;
    const int32_t *place = tidepool_array_data(game->places);
    for (; unit->task != task; unit++) {
        place += 2;
    }
    const tidepool_value *has_arrived = tidepool_results(task, NULL);
    if (!has_arrived) {
        printf("%s gives up: %s\n", unit->name, tidepool_message(task));
        unit->state = LOST;
    } else if (has_arrived->boolean) {
        printf("%s rests at %d, %d\n", unit->name, place[0], place[1]);
        unit->state = RESTING;
    }
    tidepool_release(unit->task);
    unit->task = NULL;
}

/* Tasks that are running keep the old script, and later ones get the new. */
static void move_camp(struct game *game)
{
    archive[0].text = CAMP_AT(0, 9);
    lua_getfield(game->L, 1, "reload");
    lua_call(game->L, 0, 0);
    game->units[0].state = game->units[1].state = WALKING;
}

static int play(lua_State *L)
{
    struct game *game = lua_touserdata(L, 1);
    luaL_openlibs(L);
    luaL_requiref(L, "tidepool", luaopen_tidepool, false);
    tidepool_options options;
    tidepool_options_init(&options, sizeof options);
    options.setup = setup;
    if (tidepool_configure_state(L, &options) != TIDEPOOL_OK) {
        return luaL_error(L, "%s", tidepool_detail());
    }
    setup(L, NULL);
    lua_getglobal(L, "package");
    lua_getfield(L, -1, "searchers");
    lua_pushcfunction(L, search_archive);
    lua_rawseti(L, -2, luaL_len(L, -2) + 1);
    lua_settop(L, 0);
    if (luaL_dostring(L, "return (require 'game')")) {
        return lua_error(L);
    }
    for (bool goes_on = true, has_reloaded = false; goes_on;) {
        for (tidepool_task *task; (task = tidepool_inbox_take(game->inbox));
             tidepool_release(task)) {
            finish_move(game, task);
        }
        if (!has_reloaded && game->units[0].state == RESTING && game->units[1].state == RESTING) {
            move_camp(game);
            has_reloaded = true;
        }
        goes_on = false;
        for (int i = 0; i < UNITS; i++) {
            goes_on |= game->units[i].state == WALKING;
            if (game->units[i].state == WALKING && !game->units[i].task) {
                start_move(game, i);
            }
        }
        nanosleep(&(struct timespec){.tv_nsec = 16000000}, NULL); /* in place of drawing */
    }
    return 0;
}

int main(void)
{
    const int32_t starts[2 * UNITS] = {0, 0, 9, 2, 1, 1};
    struct game game = {luaL_newstate(),
                        .units = {{.name = "scout"}, {.name = "knight"}, {.name = "dreamer"}}};
    if (!game.L ||
        tidepool_array_create(&game.places, TIDEPOOL_I32, sizeof starts / sizeof *starts) !=
            TIDEPOOL_OK ||
        tidepool_inbox_create(&game.inbox) != TIDEPOOL_OK) {
        fprintf(stderr, "cannot start: %s\n", tidepool_detail());
        return 1;
    }
    memcpy(tidepool_array_data(game.places), starts, sizeof starts);
    lua_pushcfunction(game.L, play);
    lua_pushlightuserdata(game.L, &game);
    int status = lua_pcall(game.L, 1, 0, 0);
    if (status != LUA_OK) {
        fprintf(stderr, "%s\n", luaL_tolstring(game.L, -1, NULL));
    }
    lua_close(game.L); /* finishes its pool's work */
    tidepool_inbox_destroy(game.inbox);
    tidepool_array_release(game.places);
    return status != LUA_OK;
}
