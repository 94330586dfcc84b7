-- Idle tasks: work for slots that no job needs. ../idle_tasks.py says what they are. A task's record has these fields:
--
--   kind     "shard", or "ahead" for a draft's checks
--   state    "offered", then "running", then "ended", or "passed" for checks whose result may be used again
--   token    the claim of the slot that runs it, whose worker is `worker`
--   parent   a shard's: the token of the attempt, or of the other task, that it is part of
--   draft    the draft that is checked ahead, and `job` the check or land that has joined that run
--   sent     how many messages it has sent
--   wanted   since when it has seen a job wait for a slot
--
-- Every record expires, and that is a running task's lease. Its id is dropped from any index where it then turns up.

local TASK_FIELDS = { 'kind', 'state', 'repo', 'entry', 'token', 'worker', 'parent', 'draft', 'job', 'sent' }
local OFFER_TTL, STOP_TTL = 60000, 5000
local RESULT_TTL = 600000 -- how long the result of checks that ran ahead is recent enough to be used
local OFFERS_SCANNED = 100
local WAKE_WAIT = 150 -- milliseconds within which an idle slot takes a wake-up
local WORKER_SILENCE = 3 -- seconds after which a worker's slots are no longer counted on

local function load_task(id)
  local values = id and redis.call('HMGET', key('task', id), unpack(TASK_FIELDS))
  if not values or not values[1] then return nil end
  local task = { id = id }
  for index, name in ipairs(TASK_FIELDS) do task[name] = values[index] or nil end
  return task
end

local function keep_task(task, milliseconds)
  redis.call('PEXPIRE', key('task', task.id), milliseconds)
  redis.call('PEXPIRE', key('messages', task.id), milliseconds)
end

local function offer_task(id, kind, delay, ...)
  redis.call('HSET', key('task', id), 'kind', kind, 'state', 'offered', 'sent', 0, ...)
  redis.call('PEXPIRE', key('task', id), OFFER_TTL)
  redis.call('ZADD', key('offered', kind), now + delay, id)
end

-- Removes every trace of the task, and tells its slot to stop.
local function drop_task(task)
  redis.call('DEL', key('task', task.id), key('messages', task.id))
  redis.call('ZREM', key('offered', task.kind), task.id)
  if task.token and redis.call('HDEL', key('working'), task.token) == 1 then
    redis.call('LPUSH', key('stop', task.token), 1)
    redis.call('PEXPIRE', key('stop', task.token), STOP_TTL)
  end
end

-- The offers that are due, newest first, since an older one is more likely to have been abandoned.
local function offered_tasks(kind)
  local tasks = {}
  for _, id in ipairs(redis.call('ZREVRANGEBYSCORE', key('offered', kind), now, '-inf', 'LIMIT', 0, OFFERS_SCANNED)) do
    local task = load_task(id)
    if task then table.insert(tasks, task) else redis.call('ZREM', key('offered', kind), id) end
  end
  return tasks
end

local function running_tasks()
  local tasks, working = {}, redis.call('HGETALL', key('working'))
  for index = 1, #working, 2 do
    local task = load_task(working[index + 1])
    if task then table.insert(tasks, task) else redis.call('HDEL', key('working'), working[index]) end
  end
  return tasks
end

local function task_of(token)
  return load_task(redis.call('HGET', key('working'), token))
end

local function is_held(token)
  return redis.call('HEXISTS', key('held'), token) == 1 or task_of(token) ~= nil
end

local function wake_for_tasks()
  for _, kind in ipairs({ 'shard', 'ahead' }) do
    for _, task in ipairs(offered_tasks(kind)) do wake_worker('checks', task.entry) end
  end
end

-- Sharing the slots

-- Whether no job waits for the task, so that it must give its slot to any that needs one.
local function is_speculative(task)
  if task and task.parent then task = task_of(task.parent) end
  return task ~= nil and not task.job
end

-- A run ahead stops with all its shards. If one were stopped alone, the run would start it again in its own slot.
local function stop_run_ahead(task)
  local token = task.parent or task.token
  for _, other in ipairs(running_tasks()) do
    if other.token == token or other.parent == token then drop_task(other) end
  end
end

-- How many of the slots that serve the entry are left once the waiting jobs and shards have theirs, which may be less
-- than none. Then the tasks in those slots that can be stopped.
local function spare_slots(entry)
  local spare, workers, entries, stoppable = 0, {}, {}, {}
  for _, text in ipairs(redis.call('HVALS', key('workers'))) do
    local worker = cjson.decode(text)
    local takes_jobs = not worker.stopping and worker.seen > now / 1000 - WORKER_SILENCE and not host_outage(worker.name)
    if takes_jobs and set_of(worker.entries)[entry] then
      spare, workers[worker.name] = spare + worker.slots, true
      for _, other in ipairs(worker.entries) do entries[other] = true end
    end
  end
  for _, id in ipairs(redis.call('HVALS', key('held'))) do
    local job = redis.call('HMGET', key('job', id), 'lane', 'worker')
    if job[1] == 'checks' and workers[job[2]] then spare = spare - 1 end
  end
  for _, task in ipairs(running_tasks()) do
    if workers[task.worker] then
      spare = spare - 1
      if is_speculative(task) then table.insert(stoppable, task) end
    end
  end
  for _, other in ipairs(redis.call('ZRANGE', key('turns', 'checks'), 0, -1)) do
    if entries[other] then spare = spare - redis.call('ZCARD', key('ready', 'checks', other)) end
  end
  for _, task in ipairs(offered_tasks('shard')) do
    if entries[task.entry] then spare = spare - 1 end
  end
  return spare, stoppable
end

-- Stops as many speculative tasks as the entry's waiting jobs and shards need slots.
local function make_room(entry)
  if redis.call('EXISTS', key('working')) == 0 then return end
  local spare, stoppable = spare_slots(entry)
  if spare < 0 and #stoppable > 0 then
    stop_run_ahead(stoppable[1])
    return make_room(entry)
  end
end

local function entry_with_waiting_job(entries)
  local served = set_of(entries)
  for _, entry in ipairs(redis.call('ZRANGE', key('turns', 'checks'), 0, -1)) do
    if served[entry] then return entry end
  end
end

-- A draft's checks, run ahead

local function checks_ahead_of(draft_id)
  return load_task(redis.call('HGET', key('draft', draft_id), 'ahead'))
end

local function is_latest(task)
  return redis.call('HGET', key('draft', task.draft), 'ahead') == task.id
end

-- The draft has a new head. `delay` is how long to wait for a further edit before it is checked, if it is to be.
local function draft_moved(job, draft, delay)
  local task, name = checks_ahead_of(draft.id), key('draft', draft.id)
  if task and not task.job then drop_task(task) end
  if not delay then return redis.call('HDEL', name, 'ahead') end
  offer_task(job.id, 'ahead', delay, 'repo', job.repo, 'entry', job.entry, 'draft', draft.id, 'input', draft.state)
  redis.call('HSET', name, 'ahead', job.id)
end

-- Gives the task that a new check or land joins, if any. `use` is "join", or "end" for a land that cannot.
local function join_checks_ahead(job_id, draft_id, use)
  local task = checks_ahead_of(draft_id)
  if not task or task.job then return nil end
  if use ~= 'join' or task.state == 'offered' then
    drop_task(task)
    return nil
  end
  redis.call('HSET', key('task', task.id), 'job', job_id)
  return task.id
end

-- Only a pass is left for the next job. Tests can be flaky, so whoever asks again after a failure gets a new run.
local function leave_checks_ahead(job)
  local task = load_task(job.joined)
  if not task or task.job ~= job.id then return end
  if task.state == 'passed' and is_latest(task) then
    redis.call('HDEL', key('task', task.id), 'job')
  else
    drop_task(task)
  end
end

-- What the job that has a task calls

local function slots_for_shards()
  local spare, stoppable = spare_slots(args.entry)
  return math.max(0, is_speculative(task_of(args.parent)) and spare or spare + #stoppable)
end

function operations.count_idle()
  return { idle = slots_for_shards() }
end

-- ARGV[3] is the task's input. The candidates that are not yet stored follow.
function operations.offer_shard()
  if load_task(args.id) then return { offered = true } end
  if not is_held(args.parent) or slots_for_shards() == 0 then return {} end
  offer_task(args.id, 'shard', 0, 'repo', args.repo, 'entry', args.entry, 'parent', args.parent, 'input', ARGV[3])
  for index, commit in ipairs(args.candidates) do
    redis.call('HSET', key('task', args.id), 'candidate:' .. commit, ARGV[3 + index])
  end
  wake_worker('checks', args.entry)
  return { offered = true }
end

function operations.drop_task()
  local task = load_task(args.id)
  if task then drop_task(task) end
  return {}
end

-- What a slot calls

local function take_offered()
  if entry_with_waiting_job(args.entries) then return nil end
  local served = set_of(args.entries)
  for _, kind in ipairs(args.kinds) do
    for _, task in ipairs(offered_tasks(kind)) do
      if served[task.entry] then return task end
    end
  end
end

function operations.claim_task()
  local task = task_of(args.token)
  if not task then
    task = take_offered()
    if not task then return {} end
    redis.call('ZREM', key('offered', task.kind), task.id)
    redis.call('HSET', key('task', task.id), 'state', 'running', 'token', args.token, 'worker', args.worker)
    redis.call('HSET', key('working'), args.token, task.id)
    keep_task(task, args.lease)
    wake_for_tasks()
  end
  return { id = task.id }, redis.call('HGETALL', key('task', task.id))
end

-- Whether a job has found no slot, which `make_room` cannot always foresee. A slot that was counted on may have died,
-- which shows when its wake-up is not taken.
local function is_slot_wanted(task)
  local entry, name = entry_with_waiting_job(args.entries), key('task', task.id)
  if not entry or redis.call('EXISTS', key('wake', 'checks', entry)) == 0 then
    redis.call('HDEL', name, 'wanted')
    return false
  end
  redis.call('HSETNX', name, 'wanted', now)
  return now - redis.call('HGET', name, 'wanted') > WAKE_WAIT
end

local function should_yield(task)
  if not is_speculative(task) then return false end
  local worker = redis.call('HGET', key('workers'), task.worker)
  return (task.draft and not is_latest(task)) or (worker and cjson.decode(worker).stopping) or is_slot_wanted(task)
end

-- Renews the lease, and adds messages: one from ARGV[3] onwards for each of `types`. Cached runs of checks follow.
-- `ending` is the state that the task ends in. Messages are numbered, so a call that is repeated adds none twice.
function operations.report_task()
  for index, name in ipairs(args.runs) do
    redis.call('SET', key('run', name), ARGV[2 + #args.types + index], 'EX', args.run_ttl)
  end
  local task = task_of(args.token)
  if task and (args.ending == 'failed' or task.parent and not is_held(task.parent)) then
    drop_task(task)
    task = nil
  elseif task and not args.ending and should_yield(task) then
    stop_run_ahead(task)
    task = nil
  end
  if not task then
    redis.call('DEL', key('stop', args.token))
    return { error = 'released' }
  end
  for index, kind in ipairs(args.types) do
    local number = args.sent + index
    if number > tonumber(task.sent) then
      redis.call('XADD', key('messages', task.id), number .. '-0', 'type', kind, 'data', ARGV[2 + index])
      redis.call('HSET', key('task', task.id), 'sent', number)
    end
  end
  if args.ending then
    redis.call('HDEL', key('working'), args.token)
    redis.call('HSET', key('task', task.id), 'state', args.ending)
    local draft_ttl = task.draft and redis.call('PTTL', key('draft', task.draft))
    keep_task(task, draft_ttl and math.max(math.min(draft_ttl, RESULT_TTL), args.lease) or args.lease)
  elseif #args.types > 0 or redis.call('PTTL', key('task', task.id)) < args.lease * 0.8 then
    keep_task(task, args.lease)
  end
  return {}
end

function operations.wake_for_tasks()
  wake_for_tasks()
  return {}
end
