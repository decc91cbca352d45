---@meta tidepool
-- Definitions for editors. docs/reference.md has the details. Times are seconds.

---@alias tidepool.Growth "idle_first"|"spawn_first"|"queue_first"
---@alias tidepool.OnFull "block"|"reject"|"caller"|"drop_oldest"|"drop_new"
---@alias tidepool.Status "scheduled"|"queued"|"running"|"done"|"failed"|"cancelled"
---@alias tidepool.Items any[]|tidepool.Shared|tidepool.Array|function|table|userdata

---@class tidepool.Error
---@field kind "error"|"timeout"|"cancelled"|"memory"|"transfer"|"rejected"|"closed"|"pending"|"crashed"|"unavailable"
---@field message string
---@field traceback string
---@field value any what the task raised, where that can travel
---@field index? integer of the item or future, from a map, `when`, `all` or `any`
---@field name? string the task's, for `on_error` and `retry_if`

---@class tidepool.TaskLimits
---@field timeout? number from the start of a run
---@field memory_limit? number bytes of live data
---@field priority? integer higher first
---@field retries? number after `error`, `timeout` or `crashed`
---@field retry_delay? number doubles each time
---@field max_retry_delay? number
---@field retry_jitter? number from 0 to 1

---@class tidepool.TaskOptions: tidepool.TaskLimits
---@field name? string
---@field key? string|number|fun(item: any): string|number tasks with one key run one at a time
---@field retry_if? fun(err: tidepool.Error): any
---@field keep_going? boolean for every: go on after a failure
---@field ordered? boolean for maps and reduce
---@field batch? integer|boolean items that one task runs; true lets the pool choose
---@field window? integer most items of a map in flight
---@field progress? boolean|fun(done: integer, total: integer?)
---@field fixed_delay? boolean for every: count from the end of a run

---@class tidepool.Settings: tidepool.TaskLimits
---@field min_workers? integer
---@field max_workers? number
---@field keep_alive? number
---@field growth? tidepool.Growth
---@field queue_limit? number
---@field on_full? tidepool.OnFull
---@field max_tasks? number after which a worker is replaced
---@field rate? number most attempts started in a second

---@class tidepool.Options: tidepool.Settings
---@field name? string
---@field init? fun() prepares the state that each task starts from
---@field reuse_state? boolean|"until_error"
---@field sandbox? boolean
---@field isolation? "state"|"process"|"none"
---@field on_error? fun(err: tidepool.Error)
---@field retry_if? fun(err: tidepool.Error): any

---@class tidepool.RunOptions
---@field input? string
---@field cwd? string
---@field env? table<string, string|number> added to the present variables

---@class tidepool.RunResult
---@field ok boolean
---@field code? integer
---@field signal? integer
---@field stdout string
---@field stderr string

---@alias tidepool.Latency { p50: number, p99: number, max: number }

---@class tidepool.Stats
---@field workers integer
---@field idle integer
---@field active integer
---@field stuck integer
---@field queued integer
---@field scheduled integer
---@field peak_workers integer
---@field spawned integer
---@field retired integer
---@field submitted integer
---@field completed integer
---@field failed integer
---@field cancelled integer
---@field rejected integer
---@field wait tidepool.Latency
---@field run tidepool.Latency
---@field state_source "image"|"init_per_task"|"reused"
---@field reloaded_modules table<string, string> why each is loaded for every task

---A frozen table that every task reads in place.
---@class tidepool.Shared: userdata
---@field [any] any

---@class tidepool.Future
local future = {}

---Returns the task's results, or raises its error.
---@param timeout? number
---@return any ...
function future:get(timeout) end

---@param timeout? number
---@return boolean ok
---@return any ... the results, or a tidepool.Error
function future:result(timeout) end

---@param timeout? number
---@return boolean finished
function future:wait(timeout) end

---@return tidepool.Status
function future:status() end

---@return boolean cancelled by this call
function future:cancel() end

---@return string? id of a queue's job
function future:id() end

---@class tidepool.Actor
local actor = {}

---Runs `object[method](object, ...)` as a task, in turn with the actor's other calls.
---@param method string
---@param ... any
---@return tidepool.Future
function actor:call(method, ...) end

function actor:close() end

---@class tidepool.CurrentTask
---@field name string
---@field attempt integer from 1
---@field index? integer in its map
---@field id? string of a queue's job

---@class tidepool.ListedTask: tidepool.CurrentTask
---@field status tidepool.Status
---@field elapsed number in that status
---@field traceback? string
---@field waiting_for? string

---@class tidepool.Pool
local pool = {}

---Runs a copy of `fn` on copies of the arguments, in a state of its own.
---@param fn function
---@param ... any
---@return tidepool.Future
function pool:submit(fn, ...) end

---The same pool, with options for the tasks submitted through it.
---@param options tidepool.TaskOptions
---@return tidepool.Pool
function pool:with(options) end

---@param fn fun(item: any): any, any?
---@param items tidepool.Items
---@param ... any an iterator's state, control and closing values
---@return any[]
function pool:map(fn, items, ...) end

---@param fn fun(item: any): any, any?
---@param items tidepool.Items
---@param ... any an iterator's state, control and closing values
---@return fun(): integer, boolean, any
function pool:imap(fn, items, ...) end

---Joins the totals of runs of the items, each of which starts from a copy of `initial`.
---@generic T
---@param initial T
---@param step fun(total: T, item: any): T?, any?
---@param merge fun(total: T, more: T): T?, any?
---@param items tidepool.Items
---@param ... any an iterator's state, control and closing values
---@return T
function pool:reduce(initial, step, merge, items, ...) end

---@param delay number
---@param fn function
---@param ... any
---@return tidepool.Future
function pool:after(delay, fn, ...) end

---@param period number
---@param fn function
---@param ... any
---@return tidepool.Future
function pool:every(period, fn, ...) end

---Runs `fn` on the first result of each future, and then `...`.
---@param futures tidepool.Future[]
---@param fn function
---@param ... any
---@return tidepool.Future
function pool:when(futures, fn, ...) end

---Keeps the object that `make(...)` gives, in a state of its own.
---@param make fun(...): any
---@param ... any
---@return tidepool.Actor
function pool:actor(make, ...) end

---@param status? "running"|"queued"|"scheduled"
---@param limit? integer
---@return tidepool.ListedTask[]
function pool:tasks(status, limit) end

---@param settings tidepool.Settings
function pool:configure(settings) end

---@return tidepool.Options
function pool:options() end

---@return integer started
function pool:prestart() end

---@return tidepool.Stats
function pool:stats() end

---@param timeout? number
---@return boolean idle
function pool:wait_idle(timeout) end

function pool:shutdown() end

---@return integer never_started
function pool:shutdown_now() end

---@param timeout? number
---@return boolean ended
function pool:join(timeout) end

---@param timeout? number after which the rest is cancelled
---@return boolean nothing_was_cancelled
function pool:close(timeout) end

---@class tidepool.Channel
---@operator len: integer
local channel = {}

---@param value any
---@param timeout? number
---@return true?, "timeout"?
function channel:send(value, timeout) end

---@param timeout? number
---@return any value
---@return ("timeout"|"closed")?
function channel:receive(timeout) end

---@return fun(): any
function channel:each() end

---@param err? any raised as `closed` in senders, and in receivers once it is drained
function channel:close(err) end

---@return integer descriptor
function channel:pollfd() end

---@return "r"
function channel:events() end

---@alias tidepool.StoreKey string|number|boolean

---A table that the script and all tasks may change.
---@class tidepool.Store
---@operator len: integer
local store = {}

---@param key tidepool.StoreKey
---@return any
function store:get(key) end

---@param key tidepool.StoreKey
---@param value any nil removes the key
function store:set(key, value) end

---@param key tidepool.StoreKey
---@param value any
---@return boolean claimed by this call
function store:claim(key, value) end

---@param key tidepool.StoreKey
---@param n? number 1 by default
---@return number sum
function store:add(key, n) end

---@param key tidepool.StoreKey
---@param fn fun(value: any): any, any? may be called more than once
---@return any value
---@return any? reason if `fn` has declined with one
function store:update(key, fn) end

---@return table
function store:snapshot() end

---Numbers that the script and all tasks read and write in place.
---@class tidepool.Array
---@field [integer] number
---@operator len: integer
local array = {}

---@param first integer
---@param last integer
---@param into? number[]
---@return number[]
function array:read(first, last, into) end

---@param first integer
---@param values number[]|string
function array:write(first, values) end

---@param first? integer
---@param last? integer
---@return string
function array:bytes(first, last) end

---Finished futures, for an event loop.
---@class tidepool.Inbox
---@operator len: integer
local inbox = {}

---@param watched tidepool.Future
---@return tidepool.Future
function inbox:add(watched) end

---@return tidepool.Future?
function inbox:take() end

---@return integer descriptor
function inbox:pollfd() end

---@return "r"
function inbox:events() end

function inbox:close() end

local tidepool = {}

---@type string
tidepool._VERSION = ""

---@param options? tidepool.Options
---@return tidepool.Pool
function tidepool.new(options) end

---@param options? tidepool.Options
---@return tidepool.Pool
function tidepool.single(options) end

---@param size integer
---@param options? tidepool.Options
---@return tidepool.Pool
function tidepool.fixed(size, options) end

---@param options? tidepool.Options
---@return tidepool.Pool
function tidepool.cached(options) end

---@param futures tidepool.Future[]
---@param timeout? number
---@return any[]
function tidepool.all(futures, timeout) end

---@param futures tidepool.Future[]
---@param timeout? number
---@return any ...
function tidepool.any(futures, timeout) end

---@param futures tidepool.Future[]
---@param timeout? number
---@return fun(): tidepool.Future, integer
function tidepool.as_completed(futures, timeout) end

---As `get` or `receive`, but under cqueues or luv it suspends only this coroutine.
---@param x tidepool.Future|tidepool.Channel
---@param timeout? number
---@return any ...
function tidepool.await(x, timeout) end

---@return tidepool.CurrentTask?
function tidepool.current() end

---@return tidepool.Inbox
function tidepool.inbox() end

---@param capacity? number 0 for a rendezvous; unbounded by default
---@return tidepool.Channel
function tidepool.channel(capacity) end

---@param channels tidepool.Channel[]
---@param timeout? number
---@return tidepool.Channel?
---@return any value or "timeout" or "closed"
function tidepool.select(channels, timeout) end

---@param data table
---@return tidepool.Shared
function tidepool.share(data) end

---@param shared tidepool.Shared
---@return table
function tidepool.copy(shared) end

---@return tidepool.Store
function tidepool.store() end

---@param type "f64"|"f32"|"i64"|"i32"|"u16"|"u8"
---@param length integer
---@return tidepool.Array
function tidepool.array(type, length) end

---@param first integer
---@param last number
---@param step? integer
---@return fun(): integer
function tidepool.range(first, last, step) end

---@param file string|file*
---@param options? { skip: integer?, csv: boolean? }
---@return fun(): string
function tidepool.lines(file, options) end

---Wraps a file or a socket for one hand-over, and closes it on this side.
---@param file_or_socket file*|userdata
---@return userdata
function tidepool.move(file_or_socket) end

---@param options? tidepool.Options
---@return tidepool.Options former
function tidepool.defaults(options) end

---Runs a command with no shell.
---@param argv (string|number)[]
---@param options? tidepool.RunOptions
---@return tidepool.RunResult
function tidepool.run(argv, options) end

---@param ... "TERM"|"INT"|"HUP"|"USR1"|"USR2"
---@return tidepool.Channel
function tidepool.signals(...) end

---@return string text in Prometheus's format
function tidepool.metrics() end

---@param path string|false
function tidepool.trace(path) end

---@param seconds number
function tidepool.sleep(seconds) end

---@return number
function tidepool.now() end

---@return integer
function tidepool.cpus() end

return tidepool
