-- A job's record and its moves. ../store.py lists every key, and defines the constants that are not defined here.
--
-- A script that fails keeps its earlier writes, so each operation checks first and may be repeated.
-- If a job's record was deleted or evicted, its id is dropped from any queue where it turns up, so it blocks no other job.

local operations = {}
local args = cjson.decode(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local FIELDS = {
  'format', 'state', 'status', 'repo', 'entry', 'lane', 'rank', 'order', 'submitted', 'key', 'quiet',
  'ttl', 'patience', 'approval_ttl', 'token', 'faults', 'delayed', 'cancel', 'asked', 'draft',
  'merge_queue', 'epoch', 'parent', 'offered', 'joined', 'deliveries', 'outcome', 'deadline', 'tries',
  'worker', 'lease', 'claimed', 'spared', 'approved', 'cause', 'outage', 'stalled', 'stalls', 'yields', 'looked', 'closing',
}
-- The fields that format 1 stores under another name.
local STORED_AS = { merge_queue = 'line', parent = 'basis', offered = 'top' }
local STORED_FIELDS = {}
for index, name in ipairs(FIELDS) do STORED_FIELDS[index] = STORED_AS[name] or name end

local MAX_EVENTS, MAX_FEED = 5000, 100000

local function key(...)
  return PREFIX .. table.concat({ ... }, ':')
end

local function set_of(list)
  local members = {}
  for _, member in ipairs(list) do members[member] = true end
  return members
end

local function load(id)
  local values = redis.call('HMGET', key('job', id), unpack(STORED_FIELDS))
  if not values[1] then return nil end
  local job = { id = id }
  for index, name in ipairs(FIELDS) do job[name] = values[index] or nil end
  return job
end

-- false deletes a field.
local function set(job, fields)
  local kept, dropped = {}, {}
  for name, value in pairs(fields) do
    job[name] = value or nil
    table.insert(value and kept or dropped, STORED_AS[name] or name)
    if value then table.insert(kept, value) end
  end
  if #kept > 0 then redis.call('HSET', key('job', job.id), unpack(kept)) end
  if #dropped > 0 then redis.call('HDEL', key('job', job.id), unpack(dropped)) end
end

local function emit(job, kind, data)
  local id = job.state == 'done' and FINAL_EVENT .. '-1' or '*'
  redis.call('XADD', key('events', job.id), 'MAXLEN', '~', MAX_EVENTS, id, 'type', kind, 'data', data)
end

local function announce(job, figures)
  if job.quiet then return end
  redis.call('XADD', key('feed'), 'MAXLEN', '~', MAX_FEED, '*',
    'job', job.id, 'repo', job.repo, 'entry', job.entry, 'status', job.status, 'figures', figures or '{}')
end

local function can(job, move)
  return TRANSITIONS[job.state][move] ~= nil
end

-- Changes the job's state. Unless a worker holds it in the new state, its timer and its attempt token are cleared.
local function move(job, name)
  local state = assert(TRANSITIONS[job.state][name], 'cannot ' .. name .. ' a job that is ' .. job.state)
  if state ~= 'running' and state ~= 'landing' then
    redis.call('ZREM', key('timers'), job.id)
    if job.token then redis.call('HDEL', key('held'), job.token) end
    set(job, { state = state, token = false })
  else
    set(job, { state = state })
  end
end

local function set_timer(job, milliseconds)
  redis.call('ZADD', key('timers'), now + milliseconds, job.id)
end
