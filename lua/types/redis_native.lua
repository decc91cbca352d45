---@meta _
-- What src/redis gives the modules of lua/redis. Scripts never see it.

---After a failure, a method gives nil and the reason, and the connection is closed.
---@class tidepool.redis.Socket
---@field send fun(self: tidepool.redis.Socket, words: (string|number)[]): true?, string?
---@field receive fun(self: tidepool.redis.Socket, seconds: number): ("reply"|"error"|"nothing")?, any
---@field descriptor fun(self: tidepool.redis.Socket): integer
---@field close fun(self: tidepool.redis.Socket)

---@class tidepool.redis.Native
---@field connect fun(host: string, port: integer?, tls: table?, seconds: number): tidepool.redis.Socket?, string?
---@field await fun(seconds: number, ...: integer|false|nil) until one of the descriptors is readable
---@field encode fun(...): string?, integer?, string?, ("size"|"metatable"|"type")? or the place of a bad value, what it is, and the cause
---@field decode fun(bytes: string): table?, string? a list with a field `n`, or what is wrong
---@field sort_keys fun(bytes: string): string the same values, in bytes that are the same for equal tables
---@field random_name fun(): string
---@field process_name fun(): string
---@field most_bytes integer
