-- The ways in which an attempt or a job ends.

local FIRST_BACKOFF, MAX_BACKOFF = 500, 30000

local function conclude(job, how, status, landed, figures)
  unready(job)
  leave(job, landed)
  leave_checks_ahead(job)
  move(job, how)
  set_status(job, status)
  announce(job, figures)
  redis.call('PEXPIRE', key('job', job.id), job.ttl)
  redis.call('PEXPIRE', key('events', job.id), job.ttl)
  if job.key then redis.call('PEXPIRE', job.key, job.ttl) end
end

-- Ends a job without a worker. Only the cause is stored: records.py builds the result when it is read.
local function close(job, how, status, cause, detail)
  set(job, { ending = cjson.encode({ cause = cause, detail = detail }) })
  conclude(job, how, status)
end

-- `fault` is nil when the job is only handed back. `pause` is false when the fault was its worker's death.
local function release(job, fault, lasting, pause)
  local faults = job.faults + (fault and 1 or 0)
  if fault and can(job, 'give_up') and (lasting or faults >= MAX_ATTEMPTS) then
    return close(job, 'give_up', 'error', 'fault', fault)
  end
  move(job, 'release')
  set(job, { faults = faults })
  if job.lane == 'joined' then -- from now on it does its own work, in a slot
    leave_checks_ahead(job)
    set(job, { lane = 'checks', joined = false })
  end
  if not job.epoch and job.state == 'queued' then set_status(job, 'queued') end
  if fault and pause then
    set(job, { delayed = 1 })
    set_timer(job, math.min(FIRST_BACKOFF * 4 ^ (faults - 1), MAX_BACKOFF))
  else
    make_ready(job)
  end
end

local function on_timer(id)
  local job = load(id)
  if not job then
    redis.call('ZREM', key('timers'), id)
  elseif job.token then
    release(job, 'Its worker died or stopped answering.', false, false)
  elseif job.delayed then
    set(job, { delayed = false })
    make_ready(job)
  elseif job.state == 'awaiting_approval' then
    close(job, 'expire', 'rejected', 'unanswered')
  else
    close(job, 'expire', 'error', 'unclaimed')
  end
end
