-- The merge queue of a branch. A job in it has a `top`, the commit on which the next job builds, and an `epoch`,
-- which grows whenever what it should build on changes. The jobs that have a top are always those at the front.

local function neighbour(job, step)
  local index = redis.call('ZRANK', job.line, job.id) + step
  local id = index >= 0 and redis.call('ZRANGE', job.line, index, index)[1]
  local other = id and load(id)
  if other or not id then return other or nil end
  redis.call('ZREM', job.line, id)
  return neighbour(job, step)
end

local function place(job)
  local ahead = job.epoch and neighbour(job, -1)
  return { epoch = tonumber(job.epoch or 0), first = not ahead, top = ahead and ahead.top or nil }
end

local function join(job)
  if not job.line or job.epoch then return end
  redis.call('ZADD', job.line, redis.call('INCR', key('clock')), job.id)
  set(job, { epoch = 1 })
end

local function unpark(job)
  if job and job.state == 'parked' then
    move(job, 'wake')
    make_ready(job)
  end
end

-- What was built on this job's top is void. The next job starts again, and its new top wakes the one after it.
local function void_those_behind(job)
  local behind = neighbour(job, 1)
  unpark(behind)
  while behind do
    local had_top = behind.top
    set(behind, { epoch = behind.epoch + 1, top = false, basis = false })
    behind = had_top and neighbour(behind, 1)
  end
end

local function leave(job, landed)
  if not job.epoch then return end
  if not job.top or (job.top ~= job.basis and job.top ~= landed) then
    void_those_behind(job)
  elseif not neighbour(job, -1) then
    unpark(neighbour(job, 1))
  end
  redis.call('ZREM', job.line, job.id)
  set(job, { epoch = false, top = false, basis = false })
end
