-- The merge queue of a branch. A job in it has three more fields:
--
--   offered  the commit that the next job builds on: this job's candidate, or its parent if it expects not to land
--   parent   the commit that this job built on
--   epoch    grows whenever the commit that this job should build on changes
--
-- The jobs that have made an offer are always those at the front.

-- The job behind (step 1) or ahead (step -1).
local function neighbour(job, step)
  local index = redis.call('ZRANK', job.merge_queue, job.id) + step
  local id = index >= 0 and redis.call('ZRANGE', job.merge_queue, index, index)[1]
  local other = id and load(id)
  if other or not id then return other or nil end
  redis.call('ZREM', job.merge_queue, id)
  return neighbour(job, step)
end

local function place(job)
  local ahead = job.epoch and neighbour(job, -1)
  return { epoch = tonumber(job.epoch or 0), first = not ahead, parent = ahead and ahead.offered or nil }
end

local function join(job)
  if not job.merge_queue or job.epoch then return end
  redis.call('ZADD', job.merge_queue, redis.call('INCR', key('clock')), job.id)
  set(job, { epoch = 1 })
end

local function unpark(job)
  if job and job.state == 'parked' then
    move(job, 'wake')
    make_ready(job)
  end
end

-- Whatever was built on this job's offer is out of date. The next job starts again, and its new offer wakes the one
-- after it.
local function invalidate_behind(job)
  local behind = neighbour(job, 1)
  unpark(behind)
  while behind do
    local had_offered = behind.offered
    set(behind, { epoch = behind.epoch + 1, offered = false, parent = false })
    behind = had_offered and neighbour(behind, 1)
  end
end

-- `landed` is the commit that the job put on the branch, if any. The jobs behind keep their work if they built on that
-- commit, or on this job's parent.
local function leave(job, landed)
  if not job.epoch then return end
  if not job.offered or (job.offered ~= job.parent and job.offered ~= landed) then
    invalidate_behind(job)
  elseif not neighbour(job, -1) then
    unpark(neighbour(job, 1))
  end
  redis.call('ZREM', job.merge_queue, job.id)
  set(job, { epoch = false, offered = false, parent = false })
end
