/* ---- Pacing ----
 *
 * A driver resets a GPU that spends too long on one submission. So the first run submits each job
 * in slices, from a single unit upwards, and learns the job's capacity. Later runs pack slices by
 * those capacities. */

#define LIMIT_SECONDS 0.05 /* a tenth of the shortest watchdog that we know, which is Panfrost's */
enum { MAX_GROWTH = 64, COPY_BLOCK = 1 << 16 };

static double seconds_now(void) {
    struct timespec now;
#ifdef _WIN32
    timespec_get(&now, TIME_UTC);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static uint64_t least_of(uint64_t a, uint64_t b) { return a < b ? a : b; }

static hwexport_status create_frame(Model *m, Frame *f) {
    INFO(VkFenceCreateInfo, fence, FENCE_CREATE_INFO);
    Owned *owned;
    TRY(own(m, &owned));
    owned->frame = f;
    return translated(vkCreateFence(m->device, &fence, NULL, &f->fence));
}

/* Orders a submission with the application's own commands on its queue, whatever they are. */
static void outer_barrier(const Model *m, VkCommandBuffer commands) {
    const VkPipelineStageFlags all = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    INFO(VkMemoryBarrier, memory, MEMORY_BARRIER);
    memory.srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT;
    memory.dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT;
    if (m->is_borrowed) vkCmdPipelineBarrier(commands, all, all, 0, 1, &memory, 0, NULL, 0, NULL);
}

static hwexport_status begin_commands(Model *m, Frame *f) {
    VkCommandBuffer commands, *longer = realloc(f->recorded, (f->recorded_count + 1) * sizeof *longer);
    INFO(VkCommandBufferAllocateInfo, request, COMMAND_BUFFER_ALLOCATE_INFO);
    INFO(VkCommandBufferBeginInfo, begin, COMMAND_BUFFER_BEGIN_INFO);
    REQUIRE(longer, MEMORY);
    f->recorded = longer;
    request.commandPool = m->command_pool;
    request.commandBufferCount = 1;
    VK(vkAllocateCommandBuffers(m->device, &request, &commands));
    f->recorded[f->recorded_count++] = f->commands = commands;
    f->filled = 0;
    VK(vkBeginCommandBuffer(commands, &begin));
    outer_barrier(m, commands);
    return HWEXPORT_OK;
}

static hwexport_status end_commands(Model *m, Frame *f) {
    VkCommandBuffer commands = f->commands;
    if (!commands) return HWEXPORT_OK;
    f->commands = NULL;
    outer_barrier(m, commands);
    return translated(vkEndCommandBuffer(commands));
}

static void discard_recorded(Model *m, Frame *f) {
    if (f->recorded_count)
        vkFreeCommandBuffers(m->device, m->command_pool, (uint32_t)f->recorded_count, f->recorded);
    f->recorded_count = 0;
}

/* Submits what is recorded, and waits for each submission. */
static hwexport_status submit_recorded(Model *m, Frame *f, double *seconds) {
    double start;
    INFO(VkSubmitInfo, info, SUBMIT_INFO);
    TRY(end_commands(m, f));
    start = seconds_now();
    info.commandBufferCount = 1;
    for (size_t i = 0; i < f->recorded_count; i++) {
        info.pCommandBuffers = &f->recorded[i];
        VK(vkQueueSubmit(m->queue, 1, &info, f->fence));
        VK(vkWaitForFences(m->device, 1, &f->fence, VK_TRUE, UINT64_MAX));
        VK(vkResetFences(m->device, 1, &f->fence));
    }
    *seconds = fmax(seconds_now() - start, 1e-6);
    return HWEXPORT_OK;
}

/* Submits what is recorded, without waiting. A watchdog still times each submission by itself. */
static hwexport_status queue_recorded(Model *m, Frame *f) {
    INFO(VkSubmitInfo, info, SUBMIT_INFO);
    info.commandBufferCount = 1;
    for (size_t i = 0; i < f->recorded_count; i++) {
        info.pCommandBuffers = &f->recorded[i];
        VK(vkQueueSubmit(m->queue, 1, &info, i + 1 == f->recorded_count ? f->fence : VK_NULL_HANDLE));
    }
    f->is_pending = 1;
    return HWEXPORT_OK;
}

static hwexport_status submit_once(Model *m, Frame *f, double *seconds) {
    TRY(submit_recorded(m, f, seconds));
    discard_recorded(m, f);
    return HWEXPORT_OK;
}

/* What was written is seen by all that follows, the host included. */
static void barrier(const Frame *f) {
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    INFO(VkMemoryBarrier, memory, MEMORY_BARRIER);
    memory.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    memory.dstAccessMask = memory.srcAccessMask | VK_ACCESS_SHADER_READ_BIT |
                           VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_HOST_READ_BIT;
    vkCmdPipelineBarrier(f->commands, stages, stages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &memory, 0,
                         NULL, 0, NULL);
}

/* A range of a grid's workgroups is made up of a few boxes. */
static void dispatch_boxes(const Frame *f, const uint32_t *groups, uint64_t start, uint64_t stop) {
    while (start < stop) {
        uint64_t x = start % groups[0], y = start / groups[0] % groups[1];
        uint64_t z = start / groups[0] / groups[1];
        uint64_t columns = least_of(groups[0] - x, stop - start);
        uint64_t rows = columns < groups[0] ? 1 : least_of((stop - start) / columns, groups[1] - y);
        vkCmdDispatchBase(f->commands, (uint32_t)x, (uint32_t)y, (uint32_t)z, (uint32_t)columns,
                          (uint32_t)rows, 1);
        start += columns * rows;
    }
}

/* Records the job's units from `start` up to but not including `stop`. */
static hwexport_status record_slice(Model *m, Frame *f, const Job *job, uint64_t start, uint64_t stop) {
    if (!f->commands) TRY(begin_commands(m, f));
    if (job->pipeline) {
        vkCmdPushConstants(f->commands, m->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof m->pushed,
                           m->pushed);
        vkCmdBindPipeline(f->commands, VK_PIPELINE_BIND_POINT_COMPUTE, job->pipeline);
        if (job->set)
            vkCmdBindDescriptorSets(f->commands, VK_PIPELINE_BIND_POINT_COMPUTE, m->layout, 0, 1,
                                    &job->set, 0, NULL);
        if (stop - start < job->size) dispatch_boxes(f, job->groups, start, stop);
        else vkCmdDispatch(f->commands, job->groups[0], job->groups[1], job->groups[2]);
    } else {
        VkBufferCopy span;
        span.srcOffset = job->span.srcOffset + start * COPY_BLOCK;
        span.dstOffset = job->span.dstOffset + start * COPY_BLOCK;
        span.size = least_of(stop * COPY_BLOCK, job->span.size) - start * COPY_BLOCK;
        vkCmdCopyBuffer(f->commands, job->source, job->target, 1, &span);
    }
    barrier(f);
    return HWEXPORT_OK;
}

/* Records a job whose capacity is known. */
static hwexport_status pack(Model *m, Frame *f, const Job *job) {
    uint64_t pieces = (uint64_t)fmax(ceil((double)job->size / job->capacity), 1);
    for (uint64_t start = 0, count; pieces; pieces--, start += count) {
        double share = (double)(count = (job->size - start) / pieces) / job->capacity;
        if (f->filled + share > 1) TRY(end_commands(m, f));
        TRY(record_slice(m, f, job, start, start + count));
        f->filled += share;
    }
    return HWEXPORT_OK;
}

/* Runs what is recorded, and then the job, to find its capacity.
 *
 * Twice the units never take more than twice the time, so each slice bounds the next. If even one
 * unit passes the limit, slices still grow for as long as the units run in parallel, and the job
 * shares a submission with no other. */
static hwexport_status measure(Model *m, Frame *f, Job *job) {
    uint64_t start = 0, previous = 0, wanted = 1;
    double seconds, quickest = HUGE_VAL;
    TRY(submit_once(m, f, &seconds));
    while (start < job->size) {
        uint64_t count = least_of(wanted, job->size - start);
        TRY(record_slice(m, f, job, start, start + count));
        TRY(submit_once(m, f, &seconds));
        quickest = fmin(quickest, seconds);
        if (count >= least_of(wanted, previous)) /* a short remainder says little */
            job->capacity = fmax((double)count * fmax(LIMIT_SECONDS, 2 * quickest) / seconds, 1);
        start += count;
        previous = count;
        wanted = (uint64_t)fmin(job->capacity, (double)(MAX_GROWTH * count));
    }
    if (quickest >= LIMIT_SECONDS / 2) job->capacity = fmin(job->capacity, (double)job->size);
    return HWEXPORT_OK;
}

/* A repeated job is measured twice, since a driver can be slow at the first use. */
static hwexport_status record_jobs(Model *m, Frame *f) {
    for (size_t first_job = 0, stop; first_job < f->job_count; first_job = stop) {
        const Job *head = &f->jobs[first_job];
        stop = first_job + head->repeated;
        for (m->pushed[2] = 0; m->pushed[2] < head->times; m->pushed[2]++)
            for (Job *job = &f->jobs[first_job]; job < f->jobs + stop; job++)
                TRY(f->is_measured || m->pushed[2] > 1 ? pack(m, f, job) : measure(m, f, job));
    }
    return HWEXPORT_OK;
}

/* From now on, a run is a single submission. */
static void merge_jobs(Model *m, Frame *f) {
    for (size_t i = 0; i < f->job_count; i++) f->jobs[i].capacity = HUGE_VAL;
    f->is_measured = 1;
    discard_recorded(m, f);
}

static hwexport_status run_jobs(Model *m, Frame *f) {
    double seconds;
    if (!f->recorded_count) TRY(record_jobs(m, f));
    TRY(submit_recorded(m, f, &seconds));
    if (!f->is_measured) discard_recorded(m, f);
    /* The first run's many small slices overstate the time. */
    else if (f->recorded_count > 1 && seconds < LIMIT_SECONDS) merge_jobs(m, f);
    f->is_measured = 1;
    return HWEXPORT_OK;
}

static Job copy_job(const Buffer *source, const Buffer *target, VkBufferCopy span) {
    Job job = {.source = source->handle, .target = target->handle, .span = span};
    job.repeated = 1;
    job.times = 1;
    job.size = (span.size + COPY_BLOCK - 1) / COPY_BLOCK;
    return job;
}

static hwexport_status copy_now(Model *m, const Buffer *source, const Buffer *target, VkBufferCopy span) {
    Job job = copy_job(source, target, span);
    return m->failure = measure(m, &m->chores, &job);
}
