-- The jobs that have yet to tell their forge of a commit. They take turns for each branch, in the order in which they
-- landed, so that two never open a pull request at once and an older job never overwrites a newer one's results.
-- Such a job has four more fields:
--
--   deliveries  the key of its branch's list
--   outcome     its final status, whatever becomes of the delivery
--   deadline    when to give the delivery up
--   tries       how often the delivery has failed

local function wake_first_delivery(deliveries)
  local id = redis.call('ZRANGE', deliveries, 0, 0)[1]
  local first = id and load(id)
  if id and not first then
    redis.call('ZREM', deliveries, id)
    wake_first_delivery(deliveries)
  elseif first and first.state == 'undelivered' and not first.delayed then
    make_ready(first)
  end
end

local function leave_deliveries(job)
  if not job.deliveries then return end
  redis.call('ZREM', job.deliveries, job.id)
  wake_first_delivery(job.deliveries)
end
