-- Outages: something that jobs share is down, so those that need it are held until it is back or their deadline passes.
--
--   service       scope       while it lasts                       it ends when
--   remote        repository  the repository's jobs are held       a maintenance process reaches the remote
--   registry      repository  the jobs that met it are held        one of them, let go as the `probe`, gets through
--   engine, disk  worker      that worker's slots claim nothing    its maintenance process finds it working
--   redis         ""          Redis is full, and refuses new work  it has room
--
-- A job that has met one has these fields:
--
--   stalled  when it began to wait, from which its deadline counts
--   stalls   how many of its attempts an outage has ended, for its backoff
--   outage   the name of the outage that holds it

local FIRST_BACKOFF, MAX_BACKOFF = 500, 30000
local OUTAGE_BATCH = 1000 -- jobs that one call holds or lets go, so that it does not block Redis for long
local REMOTE_OUTAGE_TTL = 60000 -- how long a remote is still probed when no job waits for it

local function backoff(failures)
  return math.min(FIRST_BACKOFF * 4 ^ (failures - 1), MAX_BACKOFF)
end

local function load_outage(name)
  local text = redis.call('HGET', key('outages'), name)
  return text and cjson.decode(text) or nil
end

local function save_outage(outage)
  redis.call('HSET', key('outages'), outage.name, cjson.encode(outage))
end

local function note_outage(service, scope, detail)
  local name = service .. ':' .. scope
  local outage = load_outage(name)
  if not outage or outage.over then outage = { name = name, service = service, scope = scope, since = now } end
  outage.detail, outage.seen = detail, now
  save_outage(outage)
  return outage
end

local function host_outage(worker)
  return load_outage('engine:' .. worker) or load_outage('disk:' .. worker)
end

-- A draft's reads and edits can mostly do with the mirror, so each is held only once it has needed the remote.
local function remote_outage(job)
  local needs_remote = job.lane == 'checks' or (job.lane == 'short' and job.stalled)
  local outage = needs_remote and load_outage('remote:' .. job.repo)
  return outage and not outage.over and outage or nil
end

-- The wait counts from the start of the outage. Otherwise each job of a merge queue would wait in turn.
local function stall(job, since)
  if job.stalled then return end
  set(job, { stalled = math.max(since, tonumber(job.approved) or math.floor(job.submitted / 1000)) })
end

local function is_overdue(job)
  return job.stalled ~= nil and now >= job.stalled + job.patience
end

local function hold(job, outage)
  stall(job, outage.since)
  set(job, { outage = outage.name })
  redis.call('ZADD', key('waiting', outage.name), now, job.id)
  if job.state == 'queued' then redis.call('ZADD', key('timers'), job.stalled + job.patience, job.id) end
end

local function unhold(job)
  if not job.outage then return end
  redis.call('ZREM', key('waiting', job.outage), job.id)
  set(job, { outage = false })
end

-- Gives the id of the last job that was let go.
local function let_go(outage, count)
  local popped, last = redis.call('ZPOPMIN', key('waiting', outage.name), count), nil
  for index = 1, #popped, 2 do
    local job = load(popped[index])
    if job then
      set(job, { outage = false })
      make_ready(job)
      last = job.id
    end
  end
  return last
end

-- The reaper lets go of any jobs that are left.
local function end_outage(outage)
  let_go(outage, OUTAGE_BATCH)
  if redis.call('EXISTS', key('waiting', outage.name)) == 0 then
    return redis.call('HDEL', key('outages'), outage.name)
  end
  outage.over = true
  save_outage(outage)
end

-- Only `setup` can tell whether a registry is back. The held jobs take turns at that, since they may need different ones.
local function hold_for_registry(job, outage)
  if not outage.due or outage.probe == job.id then
    outage.probe, outage.tries = nil, (outage.tries or 0) + 1
    outage.due = now + backoff(outage.tries)
    save_outage(outage)
  end
  hold(job, outage)
end

local function probe_registry(outage)
  local probe = outage.probe and load(outage.probe)
  if probe and set_of({ 'queued', 'running', 'landing', 'unconfirmed' })[probe.state] then return end
  if probe and probe.status ~= 'error' and probe.status ~= 'cancelled' then return end_outage(outage) end
  if now < outage.due then return end
  outage.probe = let_go(outage, 1)
  if outage.probe then save_outage(outage) else end_outage(outage) end
end

-- Whether nobody will end the outage, or nobody cares.
local function is_abandoned(outage)
  if outage.service == 'remote' then
    return now - outage.seen > REMOTE_OUTAGE_TTL and redis.call('EXISTS', key('waiting', outage.name)) == 0
  end
  return outage.service ~= 'redis' and redis.call('HEXISTS', key('workers'), outage.scope) == 0
end

local function reap_outages()
  for _, text in ipairs(redis.call('HVALS', key('outages'))) do
    local outage = cjson.decode(text)
    if outage.service == 'registry' and not outage.over then
      probe_registry(outage)
    elseif outage.over or is_abandoned(outage) then
      end_outage(outage)
    end
  end
end

function operations.note_outage()
  note_outage(args.service, args.scope, args.detail)
  return {}
end

function operations.end_outage()
  local outage = load_outage(args.service .. ':' .. args.scope)
  if outage then end_outage(outage) end
  return {}
end

function operations.note_room()
  redis.call('HDEL', key('outages'), 'redis:')
  return {}
end

-- Time in which no worker reached Redis. Either all were dead, or Redis was away and their silence says nothing of them.

local SILENCE = 2000 -- twice the time between two reaps

-- When the latest silence began and ended. One that goes on ends now.
local function latest_silence()
  local reaped = redis.call('HMGET', key('reaped'), 'at', 'silent_from', 'silent_to')
  if reaped[1] and now - reaped[1] > SILENCE then return tonumber(reaped[1]), now end
  return tonumber(reaped[2]) or 0, tonumber(reaped[3]) or 0
end

local function note_reap()
  local from, to = latest_silence()
  redis.call('HSET', key('reaped'), 'at', now, 'silent_from', from, 'silent_to', to)
end

-- If a lease ran out in or just after a silence, its worker gets one more lease in which to be heard.
local function spare_lease(job)
  local from, to = latest_silence()
  local due = tonumber(redis.call('ZSCORE', key('timers'), job.id))
  if job.spared or not job.lease or from >= due or to + job.lease <= now then return false end
  set(job, { spared = 1 })
  redis.call('ZADD', key('timers'), to + job.lease, job.id)
  return true
end
