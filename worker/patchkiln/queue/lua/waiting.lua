-- What an open job waits for: { service, detail }, or nil while it is at work. `service` is a WaitingFor of results.py.
-- A job's field `cause` holds this for its own backoff, and while its remote is slow to answer it.

-- Whether no worker serves the job's entry, and else the outage that keeps all of those that do from taking it.
local function lack_of_workers(job)
  local outage = nil
  for _, text in ipairs(redis.call('HVALS', key('workers'))) do
    local worker = cjson.decode(text)
    if set_of(worker.entries)[job.entry] and not worker.stopping and worker.seen > now / 1000 - WORKER_GONE then
      outage = job.lane == 'checks' and host_outage(worker.name)
      if not outage then return false, nil end
    end
  end
  return not outage, outage
end

local function waiting_for(job)
  if job.state == 'done' then return nil end
  if job.state == 'awaiting_approval' then return { service = 'approval' } end
  if job.state == 'delivering' then return { service = 'forge' } end
  if job.token then return job.cause and cjson.decode(job.cause) or nil end
  local has_no_worker, on_every_host = lack_of_workers(job)
  if has_no_worker then return { service = 'worker' } end
  local outage = load_outage('redis:') or on_every_host or (job.outage and load_outage(job.outage)) or remote_outage(job)
  if outage then return { service = outage.service, detail = outage.detail } end
  if job.state == 'undelivered' then return { service = 'forge' } end
  if job.state == 'parked' then return { service = 'merge_queue' } end
  return job.delayed and job.cause and cjson.decode(job.cause) or { service = 'slot' }
end
