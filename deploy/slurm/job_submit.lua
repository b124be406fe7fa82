-- Hands batch jobs to gpufleet, so that users type plain sbatch.
--
-- Put this file beside slurm.conf, set JobSubmitPlugins=lua, and restart slurmctld. If the site has a job_submit.lua
-- already, copy everything above slurm_job_submit into it, and call hand_to_gpufleet last in your own.
--
-- No job is held. It gets a begin time a little ahead, which the service keeps moving on. If the service is down, or
-- does not schedule the job's partition, that time comes and Slurm schedules the job itself.

-- Seconds for the service to find a new job.
local GRACE = 15

-- The partitions whose jobs are handed over, such as {gpu = true}. With none, all are.
local PARTITIONS = {}

local function is_set(value)
    return value ~= nil and value ~= "" and value ~= slurm.NO_VAL
end

local function first_partition(job, partitions)
    if is_set(job.partition) then
        return job.partition:match("[^,]*")
    end
    for name, partition in pairs(partitions) do
        if partition.flag_default ~= 0 then
            return name
        end
    end
end

local function is_for_gpufleet(job, partitions)
    -- Only Slurm can schedule srun, salloc, scrontab, heterogeneous jobs and those of a reservation.
    if not is_set(job.script) or job.cron_job or is_set(job.het_job_offset) or is_set(job.reservation) then
        return false
    end
    -- Any change to a job that has --ntasks-per-gpu makes Slurm 24.11 miscount its tasks.
    if is_set(job.ntasks_per_tres) and job.ntasks_per_tres ~= slurm.NO_VAL16 then
        return false
    end
    -- With `--hold --comment=gpufleet` it is handed over already, and that hold is gpufleet's to release.
    if job.priority == 0 and (job.comment or ""):find("^gpufleet") then
        return false
    end
    return next(PARTITIONS) == nil or PARTITIONS[first_partition(job, partitions) or ""]
end

local function hand_to_gpufleet(job, partitions)
    if not is_for_gpufleet(job, partitions) then
        return
    end
    local now, begin = os.time(), job.begin_time or 0
    local state = "gpufleet: managed"
    if begin > now then
        state = string.format("%s eligible=%d", state, begin)
    end
    job.begin_time = math.max(begin, now + GRACE)
    state = string.format("%s until=%d", state, job.begin_time)
    job.admin_comment = is_set(job.admin_comment) and job.admin_comment .. " " .. state or state
end

function slurm_job_submit(job, partitions, submit_uid)
    hand_to_gpufleet(job, partitions)
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, modify_uid)
    return slurm.SUCCESS
end
