-- The ways in which an attempt or a job ends.

local NOT_LOOKED = 'Redis has restarted, and no worker could look at the repository since. If Redis was restored '
  .. 'from a backup, the job may have landed.'

local function conclude(job, how, status, landed, figures)
  unready(job)
  unhold(job)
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
local function close(job, how, status, cause, detail, service)
  if is_in_doubt(job) then
    if not job.closing then
      set(job, { closing = cjson.encode({ status = status, cause = cause, detail = detail, service = service }) })
      return queue_for_look(job)
    end
    if cause == 'cancelled' then return end
    status, cause, detail = 'error', 'fault', (detail and detail .. '\n' or '') .. NOT_LOOKED
  end
  set(job, { ending = cjson.encode({ cause = cause, detail = detail, service = service }) })
  conclude(job, how, status)
end

local function retry_later(job, failures, at_least)
  set(job, { delayed = 1 })
  set_timer(job, math.max(backoff(failures), at_least))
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

local function requeue(job)
  move(job, 'release')
  if job.lane == 'joined' then -- from now on it does its own work, in a slot
    leave_checks_ahead(job)
    set(job, { lane = 'checks', joined = false })
  end
  if not job.epoch and job.state == 'queued' then set_status(job, 'queued') end
end

-- `fault` is nil when the job is only handed back. `pause` is the fewest milliseconds to wait before the next attempt,
-- or false when the fault was its worker's death.
local function release(job, fault, lasting, pause)
  if job.state == 'delivering' then return release_delivery(job, fault, lasting, pause) end
  local faults = job.faults + (fault and 1 or 0)
  if fault and can(job, 'give_up') and (lasting or faults >= MAX_ATTEMPTS) then
    return close(job, 'give_up', 'error', 'fault', fault)
  end
  requeue(job)
  set(job, { faults = faults, cause = fault and cjson.encode({ service = 'retry', detail = fault }) or false })
  if fault and pause then retry_later(job, faults, pause) else make_ready(job) end
end

-- An outage costs no attempt. The job has a backoff of its own too, since a probe may pass where the job does not.
local function release_for_outage(job, service, detail, pause)
  if job.state == 'delivering' then return release_delivery(job, detail, false, pause) end
  local scope = ({ remote = job.repo, registry = job.repo, engine = job.worker, disk = job.worker })[service]
  local outage = scope and note_outage(service, scope, detail)
  -- An attempt's time is left out of the wait, unless it only pushed again or ran into an outage that was known.
  local was_at_work = job.state == 'running' and not (outage and outage.since < tonumber(job.claimed))
  if job.stalled and was_at_work then set(job, { stalled = job.stalled + now - job.claimed }) end
  stall(job, outage and outage.since or now)
  set(job, { stalls = (job.stalls or 0) + 1, cause = cjson.encode({ service = service, detail = detail }) })
  -- The jobs behind it may need nothing from the registry.
  if service == 'registry' and job.state == 'running' then leave(job) end
  requeue(job)
  if service == 'registry' then
    hold_for_registry(job, outage)
  elseif job.state == 'queued' and is_overdue(job) then
    close(job, 'expire', 'error', 'unclaimed', detail, service)
  else
    retry_later(job, job.stalls, pause)
  end
end

local function on_timer(id)
  local job = load(id)
  if not job then
    redis.call('ZREM', key('timers'), id)
  elseif job.token then
    if not spare_lease(job) then release(job, 'Its worker died or stopped answering.', false, false) end
  elseif job.delayed then
    set(job, { delayed = false })
    make_ready(job)
  elseif job.state == 'awaiting_approval' then
    close(job, 'expire', 'rejected', 'unanswered')
  else
    local cause = waiting_for(job)
    close(job, 'expire', 'error', 'unclaimed', cause.detail, cause.service)
  end
end
