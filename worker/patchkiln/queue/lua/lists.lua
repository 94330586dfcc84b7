-- The lists of jobs, which ../lists.py reads. A job is in one list for each set of filters that it matches, so a
-- filter costs the same however many other jobs there are.
--
-- A job's listing is its repo, branch, draft and status. It outlives the job's record, so that an expired job can
-- still be taken out of its lists.

local UNLIST_BATCH = 200

local function listing_of(id)
  local text = redis.call('HGET', key('listings'), id)
  return text and cjson.decode(text)
end

-- Adds the job to the lists for one status ('' for any), or with no `submitted` removes it from them.
local function update_lists(id, listing, status, submitted)
  local member = listing.draft and id .. ':' .. listing.draft or id
  for _, owner in ipairs({ 'all', 'repo:' .. listing.repo, listing.draft and 'draft:' .. listing.draft }) do
    for _, branch in ipairs({ '', listing.branch }) do
      local list = key('list', owner, branch, status)
      if submitted then redis.call('ZADD', list, submitted, member) else redis.call('ZREM', list, member) end
    end
  end
end

local function list_job(job, listing)
  if listing.status then
    update_lists(job.id, listing, listing.status)
  else
    update_lists(job.id, listing, '', job.submitted)
    redis.call('SADD', key('repos'), listing.repo)
    for _, id in ipairs({ job.id, listing.draft }) do redis.call('ZADD', key('ids'), 0, id .. ' ' .. listing.repo) end
  end
  listing.status = job.status
  update_lists(job.id, listing, job.status, job.submitted)
  redis.call('HSET', key('listings'), job.id, cjson.encode(listing))
  if job.state == 'done' then
    local left = redis.call('PTTL', key('job', job.id))
    redis.call('ZADD', key('unlist'), now + (left < 0 and job.ttl or left), job.id)
  end
end

local function unlist_job(id, listing)
  update_lists(id, listing, '')
  update_lists(id, listing, listing.status)
  redis.call('HDEL', key('listings'), id)
  redis.call('ZREM', key('unlist'), id)
  for _, named in ipairs({ id, listing.draft }) do
    -- A draft keeps its short id for as long as any of its steps is listed.
    if redis.call('EXISTS', key('list', 'draft:' .. named, '', '')) == 0 then
      redis.call('ZREM', key('ids'), named .. ' ' .. listing.repo)
    end
  end
  if redis.call('EXISTS', key('list', 'repo:' .. listing.repo, '', '')) == 0 then
    redis.call('SREM', key('repos'), listing.repo)
  end
end

local function unlist_expired()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', key('unlist'), '-inf', now, 'LIMIT', 0, UNLIST_BATCH)) do
    if redis.call('EXISTS', key('job', id)) == 0 then unlist_job(id, listing_of(id)) end
  end
end

-- Only a new job is given its `listing`. A quiet job has none, and is in no list.
local function set_status(job, status, listing)
  if job.status == status then return end
  set(job, { status = status })
  local known = listing_of(job.id)
  if listing and known then unlist_job(job.id, known) end -- an expired job had the same idempotency key, and so this id
  if listing or known then list_job(job, listing or known) end
  emit(job, 'status', cjson.encode({ status = status }))
end

-- Moves jobs from an index of an earlier release into the lists.
function operations.migrate_index()
  redis.call('ZREM', args.index, unpack(args.ids))
  for id, listing in pairs(args.listings) do
    local job = load(id)
    if job then list_job(job, listing_of(id) or listing) end
  end
  return {}
end
