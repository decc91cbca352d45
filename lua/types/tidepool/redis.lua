---@meta tidepool.redis
-- Definitions for editors. docs/queues.md has the details. Times are seconds.

---@class tidepool.redis.JobOptions
---@field name? string
---@field timeout? number
---@field memory_limit? number
---@field retries? number
---@field retry_delay? number
---@field max_retry_delay? number
---@field retry_jitter? number
---@field ordered? boolean
---@field batch? integer|boolean
---@field window? integer
---@field progress? boolean|fun(done: integer, total: integer?)
---@field priority? integer
---@field key? string|integer
---@field retry_if? function|string
---@field keep_going? boolean
---@field fixed_delay? boolean
---@field keep_results? number
---@field id? string|integer|fun(item: any): string|integer while a job with it is stored, a submit gives that job

---@class tidepool.redis.Options: tidepool.redis.JobOptions
---@field name? string the queue's
---@field ca? string
---@field cert? string
---@field key? string the file of the client's TLS key

---@class tidepool.redis.Stats
---@field workers integer
---@field queued integer
---@field scheduled integer
---@field active integer
---@field completed integer
---@field failed integer
---@field cancelled integer
---@field oldest number

---@class tidepool.redis.Queue
local queue = {}

---@param fn function|string a module's function, or its name
---@param ... any plain data
---@return tidepool.Future
function queue:submit(fn, ...) end

---@param delay number
---@param fn function|string
---@param ... any
---@return tidepool.Future
function queue:after(delay, fn, ...) end

---@param fn function|string
---@param items tidepool.Items
---@param ... any an iterator's state, control and closing values
---@return any[]
function queue:map(fn, items, ...) end

---@param fn function|string
---@param items tidepool.Items
---@param ... any
---@return fun(): integer, boolean, any
function queue:imap(fn, items, ...) end

---@param initial any
---@param step function|string
---@param merge function
---@param items tidepool.Items
---@param ... any
---@return any
function queue:reduce(initial, step, merge, items, ...) end

---@param options tidepool.redis.JobOptions
---@return tidepool.redis.Queue
function queue:with(options) end

---@param id string|integer
---@return tidepool.Future?
function queue:future(id) end

---@param futures tidepool.Future[] jobs of this queue
---@param fn function|string
---@param ... any
---@return tidepool.Future
function queue:when(futures, fn, ...) end

---Needs the option `id`.
---@param period number
---@param fn function|string
---@param ... any
---@return tidepool.Future
function queue:every(period, fn, ...) end

---@param options { rate: number?, paused: boolean? }
function queue:configure(options) end

---@return table
function queue:options() end

---@param timeout? number
---@return boolean
function queue:wait_idle(timeout) end

---@param status? string
---@param limit? integer
---@return table[]
function queue:tasks(status, limit) end

---@param status string
---@return integer
function queue:purge(status) end

---@return tidepool.redis.Stats
function queue:stats() end

---@return fun(): string, tidepool.Error
function queue:failed() end

---@param id string|integer
---@return tidepool.Future?
function queue:retry(id) end

---@param id string|integer
---@return boolean
function queue:forget(id) end

---Runs jobs on `pool` until that is shut down.
---@param pool tidepool.Pool
---@param options { allow: string[], lease: number? }
function queue:serve(pool, options) end

function queue:close() end

local redis = {}

---@param url string
---@param options? tidepool.redis.Options
---@return tidepool.redis.Queue
function redis.connect(url, options) end

return redis
