-- The operations that workers call. ARGV[3] is the job's progress and ARGV[4] its result or its approval request.
-- Candidates follow, and then cached runs of checks.

local REAP_BATCH, LANDED_CANDIDATE_TTL = 200, 600000
local ENTRY_SILENCE = 120 -- seconds; long, so that a restart refuses no job. With no worker left, entries stay.
-- For how many milliseconds a job may wait for its remote while other jobs need its slot, or its thread of a
-- maintenance process. It doubles each time that the job gives way, so a remote that is merely slow gets its jobs done.
local REMOTE_PATIENCE = { checks = 5000, joined = 5000, short = 1000 }

local function take_unless_held(lane, entries)
  for _ = 1, OUTAGE_BATCH do
    local job = take_ready(lane, entries)
    local outage = job and remote_outage(job)
    if not outage then return job end
    hold(job, outage)
  end
  wake_workers(lane)
end

function operations.claim()
  local id = redis.call('HGET', key('held'), args.token)
  local job = id and load(id)
  if not job then
    local outage = args.lane == 'checks' and host_outage(args.worker)
    if outage then
      wake_workers(args.lane) -- passes the wake-up on
      return { outage = outage }
    end
    job = take_unless_held(args.lane, args.entries)
    if not job then return {} end
    redis.call('ZADD', key('turns', job.lane), 'XX', redis.call('INCR', key('served')), job.entry)
    move(job, 'claim')
    set(job, { token = args.token, worker = args.worker, lease = args.lease, claimed = now, spared = false, cause = false })
    redis.call('HSET', key('held'), args.token, job.id)
    set_timer(job, args.lease)
    set_status(job, 'running')
    join(job)
    wake_workers(job.lane)
    if job.lane == 'checks' then wake_for_tasks() end
  end
  local reply = { id = job.id, place = place(job), now = now, overdue = is_overdue(job), in_doubt = is_in_doubt(job) }
  reply.started = start_time()
  return reply, redis.call('HGETALL', key('job', job.id))
end

-- ARGV[3] is the worker's WorkerInfo, and ARGV[4] the Terms of its entries.
function operations.publish()
  local _, heard_since = latest_silence()
  for name, silence in pairs({ workers = WORKER_GONE, entries = ENTRY_SILENCE }) do
    local known = now - heard_since > 1000 * WORKER_GONE and redis.call('HGETALL', key(name)) or {}
    for index = 1, #known, 2 do
      if cjson.decode(known[index + 1]).seen < now / 1000 - silence then redis.call('HDEL', key(name), known[index]) end
    end
  end
  -- Added as text, since cjson would turn an empty list into an object.
  local function seen_now(json) return string.format('%s,"seen":%.3f}', json:sub(1, -2), now / 1000) end
  redis.call('HSET', key('workers'), args.name, seen_now(ARGV[3]))
  for _, entry in ipairs(args.entries) do redis.call('HSET', key('entries'), entry, seen_now(ARGV[4])) end
  return {}
end

function operations.reap()
  note_reap()
  reap_outages()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('timers'), '-inf', now, 'LIMIT', 0, REAP_BATCH)) do
    on_timer(id)
  end
  wake_workers('checks')
  wake_workers('short')
  wake_workers('joined')
  wake_workers('deliver')
  wake_for_tasks()
  running_tasks() -- forgets those whose lease has run out
  unlist_expired()
  return {}
end

function operations.rehome()
  local job = load(args.id)
  if job and redis.call('ZSCORE', key('ready', job.lane, job.entry), job.id) then
    unready(job)
    set(job, { entry = args.entry })
    make_ready(job)
  end
  return {}
end

-- An operation that only the attempt with the job's token may do. A stale attempt writes nothing at all.
local function as_holder(act)
  return function()
    local job = load(args.id)
    if not job or job.token ~= args.token then return { error = 'released' } end
    if ARGV[3] then set(job, { progress = ARGV[3] }) end
    for index, commit in ipairs(args.candidates or {}) do
      redis.call('SET', key('candidate', job.repo, commit), ARGV[4 + index], 'PX', args.keep + job.ttl)
    end
    for index, name in ipairs(args.runs or {}) do
      redis.call('SET', key('run', name), ARGV[4 + #args.candidates + index], 'EX', args.run_ttl)
    end
    for _, event in ipairs(args.events) do emit(job, event[1], event[2]) end
    if job.spared or (job.cause and not args.waited) then set(job, { spared = false, cause = false }) end
    -- Renew the lease only once a fifth of it has passed, because every write waits for the disk.
    if redis.call('ZSCORE', key('timers'), job.id) - now < args.lease * 0.8 then set_timer(job, args.lease) end
    return act(job) or (job.token and { place = place(job) }) or { error = 'released' }
  end
end

-- Whether work that may be for another repository waits for what the job occupies.
local function is_in_the_way(job)
  local lane, served = job.lane == 'short' and 'short' or 'checks', set_of(args.entries)
  for _, entry in ipairs(redis.call('ZRANGE', key('turns', lane), 0, -1)) do
    if served[entry] and (entry ~= job.repo or lane == 'short') then return true end
  end
  return false
end

-- `waited` is for how many milliseconds the job has been waiting for its remote, if that is long.
operations.beat = as_holder(function(job)
  local patience = args.waited and REMOTE_PATIENCE[job.lane]
  if not patience then return end
  local detail = 'It is slow to answer.'
  if args.waited > patience * 2 ^ (job.yields or 0) and is_in_the_way(job) then
    set(job, { yields = (job.yields or 0) + 1 })
    release_for_outage(job, 'remote', detail, 0)
  elseif not job.cause then
    set(job, { cause = cjson.encode({ service = 'remote', detail = detail }) })
  end
end)

operations.offer = as_holder(function(job)
  if not job.epoch or tonumber(job.epoch) ~= args.epoch then return end
  if job.offered ~= args.offered then invalidate_behind(job) end
  set(job, { parent = args.parent, offered = args.offered })
end)

operations.park = as_holder(function(job)
  local present = place(job)
  if not present.first and present.epoch == args.epoch then
    move(job, 'park')
    set(job, { stalled = false })
  end
end)

-- The commit point: from here on the job cannot be cancelled until a worker knows whether the commit landed.
operations.land = as_holder(function(job)
  if job.state == 'landing' then return end
  move(job, 'land')
  set(job, { stalled = false })
end)

-- A worker has looked, and the job has not landed.
operations.miss = as_holder(function(job)
  if job.state ~= 'running' then move(job, 'miss') end
  set(job, { stalled = false })
  note_look(job)
  local closing = job.closing and cjson.decode(job.closing) or (job.cancel and { status = 'cancelled', cause = 'cancelled' })
  if closing then close(job, 'cancel', closing.status, closing.cause, closing.detail, closing.service) end
end)

operations.release = as_holder(function(job)
  if args.service then return release_for_outage(job, args.service, args.fault, args.retry_after) end
  release(job, args.fault, args.lasting, args.retry_after or 0)
end)

operations.ask = as_holder(function(job)
  move(job, 'ask')
  leave(job)
  leave_checks_ahead(job)
  -- `asked` is the candidate that the answer must name, and `ending` holds the question's summary.
  set(job, { asked = args.candidate, decision = false, ending = ARGV[4] })
  for _, commit in ipairs({ args.original, args.candidate }) do
    redis.call('PEXPIRE', key('candidate', job.repo, commit), job.approval_ttl + job.patience + job.ttl)
  end
  set_timer(job, job.approval_ttl)
  set_status(job, 'awaiting_approval')
  announce(job)
end)

-- False if another step has changed the draft since this job was submitted.
local function update_draft(job, draft)
  local name = key('draft', draft.id)
  if job.draft and redis.call('HGET', name, 'state') ~= redis.call('HGET', key('job', job.id), 'draft_state') then
    return false
  end
  local has_moved = redis.call('HGET', name, 'head') ~= draft.head
  redis.call('HSET', name, 'format', FORMAT, 'repo', job.repo, 'head', draft.head, 'state', draft.state)
  if not job.draft then redis.call('PEXPIRE', name, draft.ttl) end
  if has_moved then draft_moved(job, draft, draft.check_after) end
  return true
end

-- The job gives up its slot and its place in the merge queue. Its draft goes on from the commit at once.
operations.deliver = as_holder(function(job)
  move(job, 'deliver')
  if args.draft then update_draft(job, args.draft) end
  leave(job, args.landed)
  leave_checks_ahead(job)
  set(job, {
    lane = 'deliver', joined = false, merge_queue = false, ending = false,
    deliveries = key('deliveries', job.repo, args.branch), outcome = args.status, deadline = now + args.timeout, tries = 0,
  })
  redis.call('ZADD', job.deliveries, redis.call('INCR', key('clock')), job.id)
  wake_first_delivery(job.deliveries)
end)

operations.finish = as_holder(function(job)
  local moves_draft = args.draft and job.state ~= 'delivering'
  if moves_draft and not update_draft(job, args.draft) and not args.landed then return { error = 'stale_draft' } end
  -- The result replaces the progress. The request is kept only after an error, since only then can it be retried.
  set(job, { result = ARGV[4], progress = false })
  if args.status ~= 'error' then set(job, { request = false, draft_state = false }) end
  if args.landed then redis.call('PEXPIRE', key('candidate', job.repo, args.landed), LANDED_CANDIDATE_TTL) end
  conclude(job, 'finish', args.status, args.landed, args.figures)
  return {}
end)

-- A full Redis judges a script by its first write, and then allows all of it or none. These two change nothing. So
-- new work is refused, while work under way, which needs a bounded amount of memory, can end.
local NEEDS_ROOM = set_of({ 'submit', 'claim', 'offer_shard', 'claim_task', 'note_room' })
if NEEDS_ROOM[ARGV[1]] then redis.call('SET', key('room'), 1, 'XX') else redis.call('DEL', key('room')) end

if ARGV[1] == 'submit' then restart_clock() end -- so that a job from after a restart is not in doubt
local reply, record = operations[ARGV[1]]()
for entry in pairs(woken) do make_room(entry) end
return { cjson.encode(reply), record }
