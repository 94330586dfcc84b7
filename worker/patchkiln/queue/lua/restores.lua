-- A Redis that has restarted may have been restored from a backup, and its open jobs may have landed since. Such a job
-- is *in doubt* until a worker has looked for its receipt, and may have these fields:
--
--   looked   the clock when a worker found none
--   closing  how the job was to end without a worker, which waits for that look

local restarted = nil

-- The clock at the latest restart. Redis has a new run id each time, unless its ACL keeps that from us.
local function restart_clock()
  if restarted then return restarted end
  local info = redis.pcall('INFO', 'server')
  local run_id = type(info) == 'string' and info:match('run_id:(%x+)') or ''
  local known = redis.call('HMGET', key('server'), 'run_id', 'clock')
  restarted = tonumber(known[2]) or 0
  if known[1] ~= run_id then
    restarted = known[1] and tonumber(redis.call('GET', key('clock'))) or 0
    redis.call('HSET', key('server'), 'run_id', run_id, 'clock', restarted, 'time', now)
  end
  return restarted
end

-- When that restart was noticed. A first start counts too, since Redis may have lost everything.
local function start_time()
  restart_clock()
  return tonumber(redis.call('HGET', key('server'), 'time')) or 0
end

local function is_in_doubt(job)
  if job.outcome or tonumber(job.looked or job.order) > restart_clock() then return false end
  local request = cjson.decode(redis.call('HGET', key('job', job.id), 'brief'))
  local action = type(request.step) == 'table' and request.step.action or 'land'
  return action == 'publish' or (action == 'land' and not request.dry_run)
end

local function note_look(job)
  set(job, { looked = redis.call('INCR', key('clock')) })
end

-- Queues the job for a worker's look, wherever it is now.
local function queue_for_look(job)
  local how = ({ running = 'release', parked = 'wake', awaiting_approval = 'approve' })[job.state]
  if how then move(job, how) end
  unready(job)
  unhold(job)
  leave_checks_ahead(job)
  set(job, { lane = 'checks', joined = false, ending = false, delayed = false, stalled = false, approved = now })
  if not job.epoch then set_status(job, 'queued') end
  make_ready(job)
end

-- No worker claims a job that awaits approval, so maintenance processes look for these jobs' receipts.
function operations.approvals_in_doubt()
  local ids = {}
  for _, member in ipairs(redis.call('ZRANGE', key('list', 'all', '', 'awaiting_approval'), 0, -1)) do
    local job = load(member:match('^[^:]+'))
    if job and is_in_doubt(job) then table.insert(ids, job.id) end
  end
  return { ids = ids }
end

function operations.looked()
  local job = load(args.id)
  if not job or job.state ~= 'awaiting_approval' then return {} end
  if args.has_landed then queue_for_look(job) else note_look(job) end
  return {}
end
