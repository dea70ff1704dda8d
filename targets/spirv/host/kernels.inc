/* ---- Kernels ---- */

/* FNV-1a. Drivers trust a pipeline cache's contents, so a damaged one must not reach them. */
static uint64_t checksum(const char *data, size_t size) {
    uint64_t sum = 0xcbf29ce484222325u;
    while (size--) sum = (sum ^ (unsigned char)*data++) * 0x100000001b3u;
    return sum;
}

static hwexport_status open_cache(Model *m, const char *path) {
    char *content;
    size_t size;
    INFO(VkPipelineCacheCreateInfo, info, PIPELINE_CACHE_CREATE_INFO);
    if (path && read_file(m, path, &content, &size) == HWEXPORT_OK && size > 8) {
        uint64_t sum = checksum(content + 8, size - 8);
        if (!memcmp(content, &sum, 8)) info.pInitialData = content + 8, info.initialDataSize = size - 8;
    }
    return translated(vkCreatePipelineCache(m->device, &info, NULL, &m->cache));
}

/* A cache that cannot be written is done without. */
static void save_cache(Model *m, const char *path) {
    char *data;
    size_t size;
    FILE *file;
    if (path && !vkGetPipelineCacheData(m->device, m->cache, &size, NULL) &&
        (data = allocate(m, size, 1)) && !vkGetPipelineCacheData(m->device, m->cache, &size, data) &&
        (file = fopen(path, "wb"))) {
        uint64_t sum = checksum(data, size);
        if (fwrite(&sum, 8, 1, file)) fwrite(data, 1, size, file);
        fclose(file);
    }
}

static hwexport_status create_layout(Model *m) {
    VkDescriptorSetLayoutBinding slots[MAX_BINDINGS] = {{0}};
    VkPushConstantRange pushed = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof m->pushed};
    INFO(VkDescriptorSetLayoutCreateInfo, set, DESCRIPTOR_SET_LAYOUT_CREATE_INFO);
    INFO(VkPipelineLayoutCreateInfo, layout, PIPELINE_LAYOUT_CREATE_INFO);
    for (uint32_t i = 0; i < MAX_BINDINGS; i++) {
        slots[i].binding = i;
        slots[i].descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
        slots[i].descriptorCount = 1;
        slots[i].stageFlags = pushed.stageFlags;
    }
    set.bindingCount = MAX_BINDINGS;
    set.pBindings = slots;
    VK(vkCreateDescriptorSetLayout(m->device, &set, NULL, &m->set_layout));
    layout.setLayoutCount = layout.pushConstantRangeCount = 1;
    layout.pSetLayouts = &m->set_layout;
    layout.pPushConstantRanges = &pushed;
    return translated(vkCreatePipelineLayout(m->device, &layout, NULL, &m->layout));
}

/* For the next `sets` calls of create_set. */
static hwexport_status create_descriptor_pool(Model *m, size_t sets) {
    VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, MAX_BINDINGS * (uint32_t)sets};
    Owned *owned;
    INFO(VkDescriptorPoolCreateInfo, pool, DESCRIPTOR_POOL_CREATE_INFO);
    pool.maxSets = (uint32_t)sets;
    pool.poolSizeCount = 1;
    pool.pPoolSizes = &size;
    TRY(own(m, &owned));
    VK(vkCreateDescriptorPool(m->device, &pool, NULL, &owned->pool));
    m->descriptor_pool = owned->pool;
    return HWEXPORT_OK;
}

/* Checks that the device has subgroups of this size. If it has no others, it may not be asked for them. */
static hwexport_status check_subgroup(Model *m, uint32_t size, int *must_ask) {
    INFO(VkPhysicalDeviceSubgroupSizeControlProperties, sizes, PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES);
    INFO(VkPhysicalDeviceSubgroupProperties, subgroup, PHYSICAL_DEVICE_SUBGROUP_PROPERTIES);
    INFO(VkPhysicalDeviceProperties2, properties, PHYSICAL_DEVICE_PROPERTIES_2);
    REQUIRE(needs(m, "subgroupSizeControl"), FORMAT);
    properties.pNext = &subgroup;
    subgroup.pNext = &sizes;
    vkGetPhysicalDeviceProperties2(m->physical, &properties);
    *must_ask = sizes.minSubgroupSize < sizes.maxSubgroupSize;
    REQUIRE(sizes.minSubgroupSize <= size && size <= sizes.maxSubgroupSize, FEATURE);
    REQUIRE(!*must_ask || sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT, FEATURE);
    REQUIRE(subgroup.supportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT, FEATURE);
    return HWEXPORT_OK;
}

/* `subgroup` is the subgroup size that the kernel needs, or 0. `constants` may be null. */
static hwexport_status create_pipeline(Model *m, const uint32_t *code, size_t bytes, uint32_t subgroup,
                                       const VkSpecializationInfo *constants, VkPipeline *pipeline) {
    VkResult result;
    Owned *owned;
    INFO(VkShaderModuleCreateInfo, module, SHADER_MODULE_CREATE_INFO);
    INFO(VkPipelineShaderStageRequiredSubgroupSizeCreateInfo, size,
         PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
    INFO(VkComputePipelineCreateInfo, info, COMPUTE_PIPELINE_CREATE_INFO);
    if ((size.requiredSubgroupSize = subgroup) != 0) {
        int must_ask;
        TRY(check_subgroup(m, subgroup, &must_ask));
        if (must_ask) info.stage.pNext = &size;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    TRY(own(m, &owned));
    module.pCode = code;
    module.codeSize = bytes;
    VK(vkCreateShaderModule(m->device, &module, NULL, &info.stage.module));
    info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
    info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
    info.stage.pName = "main";
    info.stage.pSpecializationInfo = constants;
    info.flags = VK_PIPELINE_CREATE_DISPATCH_BASE;
    info.layout = m->layout;
    result = vkCreateComputePipelines(m->device, m->cache, 1, &info, NULL, &owned->pipeline);
    *pipeline = owned->pipeline;
    vkDestroyShaderModule(m->device, info.stage.module, NULL);
    return translated(result);
}

/* Dispatches that name the same file share the first one's pipeline. */
static hwexport_status load_pipeline(Model *m, const char *dispatch, Job *job) {
    const char *name = string(m, member(dispatch, "file")), *size = member(dispatch, "subgroup_size");
    uint32_t subgroup = size ? (uint32_t)integer(m, size, 1, 128) : 0;
    size_t bytes;
    char *code;
    REQUIRE(name, MEMORY);
    REQUIRE(!m->damaged && !strpbrk(name, "/\\"), FORMAT);
    for (const Job *earlier = m->kernels; earlier < job; earlier++)
        if (earlier->file && !strcmp(earlier->file, name)) {
            job->pipeline = earlier->pipeline;
            return HWEXPORT_OK;
        }
    job->file = name;
    TRY(read_part(m, joined(m, "kernels", "/", name), &code, &bytes));
    /* A whole module starts with the magic number and ends with OpFunctionEnd. */
    REQUIRE(bytes >= 20 && bytes % 4 == 0 && !memcmp(code, "\3\2\43\7", 4) &&
                !memcmp(code + bytes - 4, "\70\0\1\0", 4),
            FORMAT);
    return create_pipeline(m, (const uint32_t *)(void *)code, bytes, subgroup, NULL, &job->pipeline);
}

static hwexport_status create_set(Model *m, const VkDescriptorBufferInfo *spans, size_t count,
                                  VkDescriptorSet *set) {
    INFO(VkDescriptorSetAllocateInfo, request, DESCRIPTOR_SET_ALLOCATE_INFO);
    INFO(VkWriteDescriptorSet, write, WRITE_DESCRIPTOR_SET);
    request.descriptorPool = m->descriptor_pool;
    request.descriptorSetCount = write.descriptorCount = 1;
    request.pSetLayouts = &m->set_layout;
    VK(vkAllocateDescriptorSets(m->device, &request, set));
    write.dstSet = *set;
    write.descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    for (; write.dstBinding < count; write.dstBinding++) {
        write.pBufferInfo = &spans[write.dstBinding];
        vkUpdateDescriptorSets(m->device, 1, &write, 0, NULL);
    }
    return HWEXPORT_OK;
}

static hwexport_status describe_buffers(Model *m, const char *dispatch, VkDescriptorSet *set) {
    const char *bindings = member(dispatch, "bindings"), *binding = first(bindings);
    size_t count = bindings ? length_of(bindings) : m->addresses ? 1 : 2;
    VkDescriptorBufferInfo spans[MAX_BINDINGS];
    REQUIRE(count <= MAX_BINDINGS, FORMAT);
    for (size_t i = 0; i < count; i++, binding = next(binding)) {
        int weights = binding ? is(member(binding, "buffer"), "weights") : i == 1;
        const Buffer *b = &m->buffers[weights ? WEIGHTS : ARENA];
        int64_t size = (int64_t)b->size;
        int64_t offset = binding ? integer(m, member(binding, "offset"), 0, size - 1) : 0;
        spans[i].buffer = b->handle;
        spans[i].offset = (VkDeviceSize)offset;
        spans[i].range = (VkDeviceSize)(binding ? integer(m, member(binding, "bytes"), 1, size - offset) : size);
        REQUIRE(!m->damaged && offset % 256 == 0, FORMAT);
        REQUIRE(spans[i].range <= m->properties.limits.maxStorageBufferRange, FEATURE);
    }
    return count ? create_set(m, spans, count, set) : HWEXPORT_OK;
}

#include "doubles.inc"

static hwexport_status check_doubles(Model *m) {
    enum { INVOCATIONS = 64 };
    Buffer *verdicts = &m->buffers[VERDICTS];
    VkDescriptorBufferInfo span = {VK_NULL_HANDLE, 0, 4 * INVOCATIONS};
    Job job = {.groups = {1, 1, 1}, .size = 1};
    REQUIRE(needs(m, "shaderInt64"), FORMAT);
    verdicts->size = span.range;
    TRY(create_buffer(m, verdicts, SHARED));
    memset(verdicts->mapped, 0, (size_t)verdicts->size);
    span.buffer = verdicts->handle;
    TRY(create_set(m, &span, 1, &job.set));
    TRY(create_pipeline(m, doubles_kernel, sizeof doubles_kernel, 0, NULL, &job.pipeline));
    TRY(m->failure = measure(m, &m->chores, &job));
    for (int i = 0; i < INVOCATIONS; i++) REQUIRE(verdicts->mapped[4 * i], ROUNDING);
    return HWEXPORT_OK;
}

static hwexport_status find_addresses(Model *m) {
    /* Looked up, since the loaders of some Vulkan 1.1 systems do not export it. */
    PFN_vkGetBufferDeviceAddress address =
        (PFN_vkGetBufferDeviceAddress)vkGetDeviceProcAddr(m->device, "vkGetBufferDeviceAddress");
    INFO(VkBufferDeviceAddressInfo, info, BUFFER_DEVICE_ADDRESS_INFO);
    REQUIRE(address, FEATURE);
    for (int i = 0; i < 2; i++) {
        info.buffer = m->buffers[i ? ARENA : WEIGHTS].handle;
        m->pushed[i] = address(m->device, &info);
    }
    return HWEXPORT_OK;
}

static hwexport_status add_dispatch(Model *m, const char *dispatch) {
    Job *job = &m->kernels[m->kernel_count++];
    const char *count = first(member(dispatch, "groups"));
    job->size = 1;
    for (int i = 0; i < 3; i++, count = next(count))
        job->size *= job->groups[i] = (uint32_t)integer(m, count, 1, 65535);
    TRY(load_pipeline(m, dispatch, job));
    return describe_buffers(m, dispatch, &job->set);
}

static hwexport_status create_kernels(Model *m, const char *plan) {
    const char *dispatches = member(plan, "dispatches");
    TRY(create_descriptor_pool(m, length_of(dispatches) + 1));
    m->kernel_count = 0;
    REQUIRE(m->kernels = allocate(m, length_of(dispatches), sizeof *m->kernels), MEMORY);
    for (const char *d = first(dispatches); d;) {
        const char *repeat = member(d, "repeat");
        int64_t left = repeat ? integer(m, member(repeat, "dispatches"), 1, INT32_MAX) : 1;
        Job *head = &m->kernels[m->kernel_count];
        head->times = repeat ? (uint64_t)integer(m, member(repeat, "times"), 1, 65536) : 1;
        for (; d && left--; d = next(d), head->repeated++) TRY(add_dispatch(m, d));
    }
    return HWEXPORT_OK;
}
