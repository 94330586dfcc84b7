-- The ways in which an attempt or a job ends.

local FIRST_BACKOFF, MAX_BACKOFF = 500, 30000

local function conclude(job, how, status, landed, figures)
  unready(job)
  leave(job, landed)
  leave_checks_ahead(job)
  move(job, how)
  leave_deliveries(job)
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

local function retry_later(job, failures, at_least)
  set(job, { delayed = 1 })
  set_timer(job, math.max(math.min(FIRST_BACKOFF * 4 ^ (failures - 1), MAX_BACKOFF), at_least))
end

-- A delivery is tried until its deadline, and its faults are not the job's.
local function release_delivery(job, fault, lasting, pause)
  if job.cancel then return close(job, 'give_up', job.outcome, 'cancelled') end
  if fault and (lasting or now + (pause or 0) >= tonumber(job.deadline)) then
    return close(job, 'give_up', job.outcome, 'fault', fault)
  end
  move(job, 'release')
  set(job, { tries = job.tries + 1, ending = cjson.encode({ detail = fault }) })
  if fault and pause then retry_later(job, job.tries, pause) else make_ready(job) end
end

-- `fault` is nil when the job is only handed back. `pause` is the fewest milliseconds to wait before the next attempt,
-- or false when the fault was its worker's death.
local function release(job, fault, lasting, pause)
  if job.state == 'delivering' then return release_delivery(job, fault, lasting, pause) end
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
  if fault and pause then retry_later(job, faults, pause) else make_ready(job) end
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
