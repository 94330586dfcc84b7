-- The queue of claimable jobs: priority, fairness between entries, and waking workers.

local RANK_STEP = 1e13
-- How many other claims an entry lets pass, by its best job's rank: resumed, interactive, normal, background.
-- So priority decides between entries too, but none of them starves.
local YIELDS = { [0] = 0, 1, 4, 16 }

-- The entries that want a slot. Room is made for them when the operation is over, since it may free a slot itself.
local woken = {}

-- One message is enough: each claim wakes another worker while jobs remain, and so does the reaper.
local function wake_worker(lane, entry)
  if lane == 'checks' then woken[entry] = true end
  local queue = key('wake', lane, entry)
  if redis.call('LLEN', queue) > 0 then return end
  local fields = { id = tostring(redis.call('INCR', key('clock'))), queue = cjson.encode(queue):sub(2, -2) }
  redis.call('LPUSH', queue, (string.gsub(WAKE_MESSAGE, '<(%a+)>', fields)))
end

local function wake_workers(lane)
  for _, entry in ipairs(redis.call('ZRANGE', key('turns', lane), 0, -1)) do wake_worker(lane, entry) end
end

local function make_ready(job)
  -- A job goes first if it is in a merge queue or may have moved a branch, because other jobs wait for it.
  local rank = (job.epoch or job.state == 'unconfirmed') and 0 or job.rank
  redis.call('ZADD', key('ready', job.lane, job.entry), rank * RANK_STEP + job.order, job.id)
  redis.call('ZADD', key('turns', job.lane), 'NX', redis.call('GET', key('served')) or 0, job.entry)
  if job.state == 'queued' then set_timer(job, job.patience) else redis.call('ZREM', key('timers'), job.id) end
  wake_worker(job.lane, job.entry)
end

local function unready(job)
  local ready = key('ready', job.lane, job.entry)
  if redis.call('ZREM', ready, job.id) == 1 and redis.call('EXISTS', ready) == 0 then
    redis.call('ZREM', key('turns', job.lane), job.entry)
  end
end

local function take_ready(lane, entries)
  local served, best, best_turn = set_of(entries), nil, nil
  local turns = redis.call('ZRANGE', key('turns', lane), 0, -1, 'WITHSCORES')
  for index = 1, #turns, 2 do
    if served[turns[index]] then
      local head = redis.call('ZRANGE', key('ready', lane, turns[index]), 0, 0, 'WITHSCORES')
      local turn = turns[index + 1] + YIELDS[math.floor(head[2] / RANK_STEP)]
      if not best or turn < best_turn then
        best, best_turn = { id = head[1], lane = lane, entry = turns[index] }, turn
      end
    end
  end
  if not best then return nil end
  unready(best)
  return load(best.id) or take_ready(lane, entries)
end
