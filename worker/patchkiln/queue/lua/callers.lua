-- The operations that clients call. A refusal is {error = name, ...}. Large values come as ARGV[3] onwards.

local QUIET_TTL = 300000 -- a quiet job only reads; it is in no list and sends no notice

function operations.submit()
  if redis.call('EXISTS', key('job', args.id)) == 1 then return { id = args.id } end
  local named = args.key and redis.call('GET', args.key)
  if named then
    local same = redis.call('HGET', key('job', named), 'digest') == args.digest
    return { id = named, error = not same and 'key_reused' or nil }
  end
  local entry = redis.call('HGET', key('entries'), args.entry)
  if not entry then return { error = 'unknown_repository' } end
  local terms = cjson.decode(entry)
  if type(terms.refusal) == 'string' and not args.quiet then return { error = 'refused', why = terms.refusal } end
  local draft = args.draft and redis.call('HMGET', key('draft', args.draft), 'repo', 'head', 'state') or {}
  if args.draft and draft[1] ~= args.repo then return { error = 'unknown_draft' } end
  if args.head and draft[2] ~= args.head then return { error = 'stale_draft', head = draft[2] } end
  local in_merge_queue = args.merge_queue and redis.call('ZCARD', args.merge_queue) or 0
  if math.max(in_merge_queue, redis.call('ZCARD', key('ready', args.lane, args.entry))) >= terms.max_queued then
    return { error = 'queue_full', limit = terms.max_queued }
  end

  local job = { id = args.id }
  local joined = args.checks_ahead and join_checks_ahead(job.id, args.draft, args.checks_ahead)
  set(job, {
    format = FORMAT, state = 'queued', repo = args.repo, entry = args.entry, rank = args.rank,
    lane = joined and 'joined' or args.lane, joined = joined,
    order = redis.call('INCR', key('clock')), submitted = time[1] * 1000000 + time[2], faults = 0,
    key = args.key, digest = args.digest, merge_queue = args.merge_queue, quiet = args.quiet and 1 or nil,
    draft = args.draft, draft_state = draft[3], brief = ARGV[4], request = ARGV[3], trace = args.trace,
    ttl = args.quiet and QUIET_TTL or terms.ttl, patience = terms.patience, approval_ttl = terms.approval_ttl,
  })
  if args.key then redis.call('SET', args.key, args.id) end
  set_status(job, 'queued', args.listing)
  make_ready(job)
  return { id = args.id }
end

-- Applies a deadline that has passed, even when no worker is alive to reap. A parked job has no deadline of its own,
-- so that of the first job in its merge queue is applied. Gives what the job waits for.
function operations.tick()
  local job = load(args.id)
  if job and job.state == 'undelivered' then wake_first_delivery(job.deliveries) end
  local id = job and job.state == 'parked' and redis.call('ZRANGE', job.merge_queue, 0, 0)[1] or args.id
  local due = redis.call('ZSCORE', key('timers'), id)
  if due and tonumber(due) <= now then on_timer(id) end
  job = job and load(args.id)
  local cause = job and waiting_for(job)
  local first = cause and cause.service == 'merge_queue' and load(id)
  local ahead = first and waiting_for(first)
  return ahead and ahead.service ~= 'slot' and ahead.service ~= 'retry' and ahead or cause or {}
end

function operations.cancel()
  local job = load(args.id)
  if not job then return { error = 'unknown_job' } end
  if can(job, 'cancel') then
    close(job, 'cancel', job.outcome or 'cancelled', 'cancelled')
  elseif job.state ~= 'done' then
    set(job, { cancel = 1 }) -- takes effect only if the commit turns out not to have landed, or the forge fails
  end
  return {}
end

function operations.decide()
  local job = load(args.id)
  if not job then return { error = 'unknown_job' } end
  if redis.call('HGET', key('job', job.id), 'decision') == ARGV[3] then return {} end
  if not can(job, 'approve') then return { error = 'not_awaiting', status = job.status } end
  if job.asked ~= args.candidate then return { error = 'other_candidate', candidate = job.asked } end
  set(job, { decision = ARGV[3] })
  if args.approved then
    move(job, 'approve')
    set(job, { ending = false, approved = now, stalled = false })
    set_status(job, 'queued')
    make_ready(job)
  else
    close(job, 'deny', 'rejected', 'denied')
  end
  return {}
end
