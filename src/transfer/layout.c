#include "transfer/layout.h"

#include "os/hash.h"

#include <lauxlib.h>

/* A tag is a type, a variant, and a bit for what the collector owns. */
enum {
    TYPE_BITS = 0x0F,
    COLLECTABLE = 0x40,
    RAW_INTEGER = LUA_TNUMBER,
    RAW_SHORT_STRING = LUA_TSTRING | COLLECTABLE,
    RAW_TABLE = LUA_TTABLE | COLLECTABLE,
    RAW_USERDATA = LUA_TUSERDATA | COLLECTABLE
};

/* An instruction is 7 bits of this, 8 of A, a flag, 8 of B and 8 of C. Bx is the last three. */
enum opcode {
    RAW_LOADI = 1,
    RAW_LOADK = 3,
    RAW_GETUPVAL = 9,
    RAW_GETTABUP = 11,
    RAW_SETTABUP = 15,
    RAW_CONCAT = 53,
    RAW_JMP = 56,
    RAW_CALL = 68,
    RAW_TAILCALL,
    RAW_RETURN,
    RAW_RETURN0,
    RAW_RETURN1
};
#define OPCODE_OF(word) ((word)&0x7F)
#define A_OF(word) ((word) >> 7 & 0xFF)
#define B_OF(word) ((word) >> 16 & 0xFF)
#define C_OF(word) ((word) >> 24)
#define BX_OF(word) ((word) >> 15)

union raw_bits {
    const void *pointer;
    lua_Integer integer;
    lua_Number real;
};

struct raw_value {
    union raw_bits bits;
    unsigned char tag;
};

struct raw_node {
    union raw_bits bits;
    unsigned char tag, key_tag;
    int next;
    union raw_bits key;
};

struct raw_table {
    void *next;
    unsigned char type, marks, flags, log_nodes;
    unsigned limit;
    const void *array;
    const struct raw_node *nodes;
#if LUA_VERSION_NUM < 505
    void *last_free;
#endif
    const void *metatable;
};

struct raw_string {
    void *next;
    unsigned char type, marks, extra, length;
    unsigned hash;
    size_t long_length;
    char short_text[];
};

struct raw_prototype {
    void *next;
    unsigned char type, marks, parameters, flags, registers;
    int upvalue_count, constant_count, code_size, line_count, inner_count, other_sizes[4];
    const struct raw_value *constants;
    const uint32_t *code;
    const struct raw_prototype *const *inner;
    const struct {
        void *name;
        unsigned char is_local, index;
    } * upvalues;
};

struct raw_cell {
    void *next;
    unsigned char type, marks;
    const struct raw_value *value;
};

struct raw_closure {
    void *next;
    unsigned char type, marks, upvalue_count;
    void *gray_list;
    const struct raw_prototype *prototype;
    const struct raw_cell *cells[];
};

/* ---- Tables and upvalues ---- */

#if LUA_VERSION_NUM < 505
/* The length operator may keep a hint in `limit`. The size is then the next power of two. */
static size_t array_size(const struct raw_table *table)
{
    size_t size = table->flags & 0x80 ? 1 : table->limit;
    while (size < table->limit) {
        size *= 2;
    }
    return size;
}

static struct raw_value item_of(const struct raw_table *table, size_t place)
{
    return ((const struct raw_value *)table->array)[place];
}

static size_t array_bytes(size_t size)
{
    return size * sizeof(struct raw_value);
}

static const void *array_start(const struct raw_table *table)
{
    return table->array;
}
#else
static size_t array_size(const struct raw_table *table)
{
    return table->limit;
}

/* The values lie before that address, backwards, and the tags after a hint for the length. */
static struct raw_value item_of(const struct raw_table *table, size_t place)
{
    return (struct raw_value){((const union raw_bits *)table->array)[-1 - (ptrdiff_t)place],
                              ((const unsigned char *)table->array)[sizeof(unsigned) + place]};
}

static size_t array_bytes(size_t size)
{
    return size > 0 ? size * (sizeof(union raw_bits) + 1) + sizeof(unsigned) : 0;
}

static const void *array_start(const struct raw_table *table)
{
    return (const union raw_bits *)table->array - table->limit;
}
#endif

/* A short string's own hash tells it from an earlier one at its address. */
static inline uint64_t word_of(unsigned tag, union raw_bits bits)
{
    if (tag == RAW_SHORT_STRING) {
        return (uintptr_t)bits.pointer ^ (uint64_t)((const struct raw_string *)bits.pointer)->hash
                                             << 32;
    }
    unsigned type = tag & TYPE_BITS;
    uint64_t word = type == LUA_TNUMBER   ? (uint64_t)bits.integer
                    : type > LUA_TBOOLEAN ? (uintptr_t)bits.pointer
                                          : 0;
    return word + tag * GOLDEN_RATIO;
}

static inline uint64_t digest_item(size_t place, struct raw_value item)
{
    uint64_t key = word_of(RAW_INTEGER, (union raw_bits){.integer = (lua_Integer)place + 1});
    return item.tag & TYPE_BITS ? hash_pair(key, word_of(item.tag, item.bits)) : 0;
}

static uint64_t digest_table(const struct raw_table *table)
{
    uint64_t sum = hash_mix((uintptr_t)table->metatable);
    for (size_t place = 0, size = array_size(table); place < size; place++) {
        sum += digest_item(place, item_of(table, place));
    }
    const struct raw_node *end = table->nodes + ((size_t)1 << table->log_nodes);
    for (const struct raw_node *node = table->nodes; node < end; node++) {
        if (node->tag & TYPE_BITS) {
            sum += hash_pair(word_of(node->key_tag, node->key), word_of(node->tag, node->bits));
        }
    }
    return sum;
}

uint64_t digest_of(const void *object)
{
    const struct raw_closure *closure = object;
    uint64_t sum = 0;
    if (closure->type == LUA_TTABLE) {
        sum = digest_table(object);
    } else {
        for (size_t i = 0; i < closure->upvalue_count; i++) {
            sum += digest_item(i, *closure->cells[i]->value);
        }
    }
    return sum | 1;
}

size_t count_older_objects(const void *object)
{
    size_t count = 0;
    for (const struct raw_table *older = object; older; older = older->next) {
        count++;
    }
    return count;
}

bool table_holds_tables(const void *object)
{
    const struct raw_table *table = object;
    bool found = false;
    for (size_t place = 0, size = array_size(table); !found && place < size; place++) {
        found = item_of(table, place).tag == RAW_TABLE;
    }
    for (size_t i = 0; !found && i < (size_t)1 << table->log_nodes; i++) {
        const struct raw_node *node = &table->nodes[i];
        found = node->tag == RAW_TABLE || (node->tag & TYPE_BITS && node->key_tag == RAW_TABLE);
    }
    return found;
}

bool table_has_metatable(const void *table)
{
    return ((const struct raw_table *)table)->metatable != NULL;
}

bool table_has_key(const void *object, const void *other_table)
{
    const struct raw_table *table = object;
    const struct raw_node *node =
        table->nodes + (unsigned)(uintptr_t)other_table % (((1U << table->log_nodes) - 1) | 1);
    while (node->next && !(node->key_tag == RAW_TABLE && node->key.pointer == other_table)) {
        node += node->next;
    }
    return node->key_tag == RAW_TABLE && node->key.pointer == other_table && node->tag & TYPE_BITS;
}

static inline void read_slot(struct slot *slot, unsigned tag, union raw_bits bits)
{
    slot->type = tag == RAW_INTEGER ? SLOT_INTEGER : (int)(tag & TYPE_BITS);
    slot->integer = slot->type == LUA_TBOOLEAN ? tag != LUA_TBOOLEAN : bits.integer;
    if (slot->type == LUA_TSTRING) {
        const struct raw_string *string = bits.pointer;
        bool is_short = tag == RAW_SHORT_STRING;
        slot->size = is_short ? string->length : string->long_length;
        slot->text = string->short_text;
        if (LUA_VERSION_NUM >= 505 && !is_short) {
            memcpy(&slot->text, string->short_text, sizeof slot->text);
        }
    }
}

bool table_next(const void *object, size_t *place, struct slot *key, struct slot *value)
{
    const struct raw_table *table = object;
    size_t items = array_size(table);
    while (*place < items) {
        struct raw_value item = item_of(table, (*place)++);
        if (item.tag & TYPE_BITS) {
            read_slot(key, RAW_INTEGER, (union raw_bits){.integer = (lua_Integer)*place});
            read_slot(value, item.tag, item.bits);
            return true;
        }
    }
    while (*place - items < (size_t)1 << table->log_nodes) {
        const struct raw_node *node = &table->nodes[(*place)++ - items];
        if (node->tag & TYPE_BITS) {
            read_slot(key, node->key_tag, node->key);
            read_slot(value, node->tag, node->bits);
            return true;
        }
    }
    return false;
}

struct snapshot {
    uint64_t digest;
    const void *metatable;
    size_t items, nodes;
    _Alignas(uint64_t) char bytes[];
};

size_t snapshot_size(const void *object)
{
    enum { LEAST_SLOTS = 1024 };
    const struct raw_table *table = object;
    size_t nodes = (size_t)1 << table->log_nodes;
    return array_size(table) + nodes < LEAST_SLOTS
               ? 0
               : sizeof(struct snapshot) + array_bytes(array_size(table)) +
                     nodes * sizeof *table->nodes;
}

/* Real digests are odd. */
uint64_t snapshot_take(const void *object, uint64_t digest, void *memory)
{
    const struct raw_table *table = object;
    struct snapshot *snapshot = memory;
    *snapshot = (struct snapshot){digest, table->metatable, array_size(table),
                                  (size_t)1 << table->log_nodes};
    size_t size = snapshot->nodes * sizeof *table->nodes;
    memcpy(snapshot->bytes, table->nodes, size);
    if (snapshot->items > 0) {
        memcpy(snapshot->bytes + size, array_start(table), array_bytes(snapshot->items));
    }
    return (uintptr_t)snapshot;
}

static bool is_as_before(const void *object, uint64_t digest)
{
    enum { LEAST_ADDRESS = 256 };
    if (digest & 1 || digest < LEAST_ADDRESS) {
        return digest == digest_of(object);
    }
    const struct snapshot *snapshot =
        (const void *)(uintptr_t)digest; // NOLINT(performance-no-int-to-ptr)
    const struct raw_table *table = object;
    size_t size = snapshot->nodes * sizeof *table->nodes;
    return (snapshot->metatable == table->metatable && snapshot->items == array_size(table) &&
            snapshot->nodes == (size_t)1 << table->log_nodes &&
            memcmp(snapshot->bytes, table->nodes, size) == 0 &&
            (snapshot->items == 0 || memcmp(snapshot->bytes + size, array_start(table),
                                            array_bytes(snapshot->items)) == 0)) ||
           snapshot->digest == digest_of(object);
}

size_t list_find_change(const void *list, const uint64_t *digests, size_t start, size_t count)
{
    for (; start < count; start++) {
        struct raw_value item = item_of(list, start);
        if (!(item.tag & TYPE_BITS) ||
            (digests && digests[start] &&
             (item.tag == RAW_USERDATA || !is_as_before(item.bits.pointer, digests[start])))) {
            break;
        }
    }
    return start;
}

size_t list_find_address(const void *list, const void *address, size_t count)
{
    size_t place = 0;
    for (; place < count; place++) {
        struct raw_value item = item_of(list, place);
        if ((item.tag & TYPE_BITS) >= LUA_TTABLE && item.bits.pointer == address) {
            break;
        }
    }
    return place;
}

/* ---- Code ---- */

static const char *text_constant(const struct raw_prototype *code, size_t index)
{
    const struct raw_value *constant = &code->constants[index];
    return constant->tag == RAW_SHORT_STRING
               ? ((const struct raw_string *)constant->bits.pointer)->short_text
               : NULL;
}

/* `require` has just been fetched. It and pcall both take the name in the next register. */
static const char *required_constant(const struct raw_prototype *code, const uint32_t *fetch)
{
    bool is_constant = OPCODE_OF(fetch[1]) == RAW_LOADK && A_OF(fetch[1]) == A_OF(fetch[0]) + 1 &&
                       (OPCODE_OF(fetch[2]) == RAW_CALL || OPCODE_OF(fetch[2]) == RAW_TAILCALL);
    return is_constant ? text_constant(code, BX_OF(fetch[1])) : NULL;
}

static unsigned scan_code(const struct raw_prototype *code, const bool *has_globals,
                          mention_visitor *visit, void *data)
{
    unsigned flags = 0;
    for (const uint32_t *next = code->code; next < code->code + code->code_size; next++) {
        const char *name = NULL;
        if (OPCODE_OF(*next) == RAW_GETTABUP && has_globals[B_OF(*next)] &&
            (name = text_constant(code, C_OF(*next)))) {
            bool requires = strcmp(name, "require") == 0;
            const char *module = requires ? required_constant(code, next) : NULL;
            flags |= requires && !module ? CODE_REQUIRES_ANY : 0;
            flags |= strcmp(name, "_G") == 0 ? CODE_PASSES_GLOBALS : 0;
            visit(data, READS_GLOBAL, name);
            if (module) {
                visit(data, REQUIRES_MODULE, module);
            }
        } else if (OPCODE_OF(*next) == RAW_SETTABUP && has_globals[A_OF(*next)] &&
                   (name = text_constant(code, B_OF(*next)))) {
            visit(data, SETS_GLOBAL, name);
        }
        flags |=
            OPCODE_OF(*next) == RAW_GETUPVAL && has_globals[B_OF(*next)] ? CODE_PASSES_GLOBALS : 0;
        flags |= OPCODE_OF(*next) == RAW_CONCAT ? CODE_MAKES_STRINGS : 0;
    }
    for (int i = 0; i < code->constant_count; i++) {
        flags |= (code->constants[i].tag & TYPE_BITS) == LUA_TSTRING ? CODE_MAKES_STRINGS : 0;
        if (flags & CODE_PASSES_GLOBALS && text_constant(code, (size_t)i)) {
            visit(data, OTHER_CONSTANT, text_constant(code, (size_t)i));
        }
    }
    for (int i = 0; i < code->inner_count; i++) {
        const struct raw_prototype *inner = code->inner[i];
        bool inherited[UINT8_MAX];
        for (int up = 0; up < inner->upvalue_count; up++) {
            inherited[up] = !inner->upvalues[up].is_local && has_globals[inner->upvalues[up].index];
        }
        flags |= scan_code(inner, inherited, visit, data);
    }
    return flags;
}

unsigned code_scan(const void *lua_closure, const bool *has_globals, mention_visitor *visit,
                   void *data)
{
    return scan_code(prototype_of(lua_closure), has_globals, visit, data);
}

/* Every function ends in a `return` of nothing, which only a jump leads to if another precedes it.
 * B is one more than the number of results, or 0 if that is not known. */
bool code_returns_no_value(const void *lua_closure)
{
    const struct raw_prototype *code = prototype_of(lua_closure);
    for (int at = 0; at < code->code_size; at++) {
        uint32_t word = code->code[at];
        if (OPCODE_OF(word) == RAW_RETURN1 || (OPCODE_OF(word) == RAW_RETURN && B_OF(word) != 1)) {
            return false;
        }
    }
    return true;
}

enum silence code_silence(const void *lua_closure)
{
    const struct raw_prototype *code = prototype_of(lua_closure);
    int last = code->code_size - 1;
    if (last == 0 || OPCODE_OF(code->code[last - 1]) < RAW_RETURN ||
        OPCODE_OF(code->code[last - 1]) > RAW_RETURN1) {
        return MAY_RETURN_NOTHING;
    }
    enum silence silence = ALWAYS_RETURNS;
    for (int at = 0; at < last; at++) {
        uint32_t word = code->code[at];
        if (OPCODE_OF(word) == RAW_RETURN0 || (OPCODE_OF(word) == RAW_RETURN && B_OF(word) == 1) ||
            (OPCODE_OF(word) == RAW_JMP && at + 2 + (int)(word >> 7) - (1 << 24) == last)) {
            return MAY_RETURN_NOTHING;
        }
        silence = OPCODE_OF(word) == RAW_RETURN && B_OF(word) == 0 ? RETURNS_A_CALL : silence;
    }
    return silence;
}

bool code_has_literal(const void *lua_closure, lua_Integer number)
{
    const struct raw_prototype *code = prototype_of(lua_closure);
    bool found = false;
    for (int at = 0; at < code->code_size; at++) {
        uint32_t word = code->code[at];
        found |= OPCODE_OF(word) == RAW_LOADI && (lua_Integer)BX_OF(word) - UINT16_MAX == number;
    }
    for (int i = 0; i < code->constant_count; i++) {
        found |= code->constants[i].tag == RAW_INTEGER && code->constants[i].bits.integer == number;
    }
    return found;
}

/* ---- The check ---- */

static void add_mention(void *text, enum mention mention, const char *name)
{
    luaL_addchar((luaL_Buffer *)text, (char)('0' + mention));
    luaL_addstring(text, name);
}

static bool are_keys_as_known(lua_State *L)
{
    enum { KEYS = 20, LONG = 50 };
    static const char text[LONG] = "x";
    bool is_known = true;
    lua_newtable(L);
    const void *table = lua_topointer(L, -1);
    for (int i = 0; i < KEYS; i++) {
        lua_newtable(L);
        const void *key = lua_topointer(L, -1);
        lua_pushlstring(L, text, LONG);
        lua_rawset(L, -3);
        is_known &= table_has_key(table, key);
    }
    struct slot key;
    struct slot value;
    return is_known && table_next(table, &(size_t){0}, &key, &value) && value.size == LONG &&
           *value.text == 'x';
}

/* Each step reads only through what the ones before it have confirmed. */
bool layout_is_as_known(lua_State *L)
{
    int top = lua_gettop(L);
    if (luaL_loadstring(L, "local t = { 7, 8, 9, k = true } return t, function()"
                           " a = function() return require 'm' .. t[b] end end") != LUA_OK) {
        lua_error(L);
    }
    lua_call(L, 0, 2);
    lua_pushvalue(L, -2);
    lua_setmetatable(L, -3);
    const struct raw_table *table = lua_topointer(L, -2);
    const struct raw_closure *closure = lua_topointer(L, -1);
    luaL_Buffer text;
    luaL_buffinit(L, &text);
    bool is_known =
        table->metatable == table && array_size(table) == 3 &&
        item_of(table, 2).bits.integer == 9 && table->log_nodes == 0 &&
        table->nodes->key_tag == RAW_SHORT_STRING && closure->upvalue_count == 2 &&
        closure->cells[1] == lua_upvalueid(L, top + 2, 2) &&
        closure->cells[1]->value->bits.pointer == table && closure->prototype->upvalue_count == 2 &&
        closure->prototype->inner_count == 1 &&
        code_scan(closure, (bool[]){true, false}, add_mention, &text) == CODE_MAKES_STRINGS;
    luaL_pushresult(&text);
    is_known =
        is_known && strcmp(lua_tostring(L, -1), "1a0require2m0b") == 0 && are_keys_as_known(L);
    lua_settop(L, top);
    return is_known;
}
