/* ---- Buffers ---- */

/* The host never touches the buffer, only writes it, or also reads it. */
typedef enum { DEVICE_ONLY, UPLOADED, SHARED } Use;

/* The best of the `allowed` memory types, or UINT32_MAX. The host reads uncached memory many times
 * more slowly. Among equals, the driver's order holds. */
static uint32_t memory_type(const Model *m, uint32_t allowed, Use use) {
    const uint32_t local = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
    const uint32_t cached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    const uint32_t mappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t required = use == DEVICE_ONLY ? 0 : mappable;
    uint32_t preferred = use == SHARED ? local | cached : local;
    uint32_t best = UINT32_MAX, merit = 0;
    for (uint32_t i = 0; i < m->memory.memoryTypeCount; i++) {
        uint32_t flags = m->memory.memoryTypes[i].propertyFlags;
        int is_special = (flags & ~(local | cached | mappable)) != 0; /* or needs a feature */
        if (!(allowed >> i & 1) || is_special || (flags & required) != required) continue;
        if (best == UINT32_MAX || (flags & preferred) > merit) best = i, merit = flags & preferred;
    }
    return best;
}

/* Whether the best memory for the host is the device's own, so that no copy is needed. */
static int is_unified(const Model *m) {
    uint32_t type = memory_type(m, UINT32_MAX, SHARED);
    return type != UINT32_MAX &&
           m->memory.memoryTypes[type].propertyFlags & VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
}

static hwexport_status create_buffer(const Model *m, Buffer *b, Use use) {
    VkResult result;
    VkMemoryRequirements required;
    void *mapped = NULL;
    INFO(VkBufferCreateInfo, info, BUFFER_CREATE_INFO);
    INFO(VkMemoryAllocateFlagsInfo, extra, MEMORY_ALLOCATE_FLAGS_INFO);
    INFO(VkMemoryAllocateInfo, request, MEMORY_ALLOCATE_INFO);
    info.size = b->size;
    info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                 VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    if (m->addresses) {
        info.usage |= VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
        extra.flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;
    }
    VK(vkCreateBuffer(m->device, &info, NULL, &b->handle));
    vkGetBufferMemoryRequirements(m->device, b->handle, &required);
    request.pNext = &extra;
    request.allocationSize = required.size;
    do { /* the best type that has room, since an integrated GPU's own heap can be small */
        VkDeviceMemory memory;
        request.memoryTypeIndex = memory_type(m, required.memoryTypeBits, use);
        REQUIRE(request.memoryTypeIndex != UINT32_MAX, MEMORY);
        required.memoryTypeBits ^= 1u << request.memoryTypeIndex;
        if (!(result = vkAllocateMemory(m->device, &request, NULL, &memory))) b->memory = memory;
    } while (result == VK_ERROR_OUT_OF_DEVICE_MEMORY);
    VK(result);
    VK(vkBindBufferMemory(m->device, b->handle, b->memory, 0));
    if (use != DEVICE_ONLY) VK(vkMapMemory(m->device, b->memory, 0, b->size, 0, &mapped));
    b->mapped = mapped;
    return HWEXPORT_OK;
}

/* One that hwexport_destroy frees. Kernels use whole words, so its size is rounded up. */
static hwexport_status add_buffer(Model *m, size_t bytes, Use use, Buffer **b) {
    Owned *owned;
    TRY(own(m, &owned));
    *b = &owned->buffer;
    (*b)->size = ((VkDeviceSize)bytes + 3) / 4 * 4;
    TRY(create_buffer(m, *b, use));
    if ((*b)->mapped) memset((*b)->mapped, 0, (size_t)(*b)->size);
    return HWEXPORT_OK;
}

static hwexport_status fill_buffers(Model *m) {
    Buffer *b = m->buffers, *ports = &b[m->staged ? STAGING : ARENA];
    VkBufferCopy whole = {0, 0, b[WEIGHTS].size};
    TRY(create_buffer(m, &b[ARENA], m->staged ? DEVICE_ONLY : SHARED));
    TRY(create_buffer(m, &b[WEIGHTS], m->staged ? DEVICE_ONLY : UPLOADED));
    if (m->staged) {
        b[STAGING].size = whole.size;
        for (int side = INPUTS; side <= OUTPUTS; side++)
            for (const Port *p = m->ports[side]; p < m->ports[side] + m->port_count[side]; p++)
                if (b[STAGING].size < p->span.srcOffset + p->span.size)
                    b[STAGING].size = p->span.srcOffset + p->span.size;
        for (const State *s = m->states; s < m->states + m->state_count; s++)
            if (b[STAGING].size < s->span.dstOffset + s->span.size)
                b[STAGING].size = s->span.dstOffset + s->span.size;
        if (member(m->plan, "training") && b[STAGING].size < b[ARENA].size) b[STAGING].size = b[ARENA].size;
        TRY(create_buffer(m, &b[STAGING], SHARED));
    }
    TRY(read_weights(m, b[m->staged ? STAGING : WEIGHTS].mapped, (size_t)whole.size));
    if (m->staged) TRY(copy_now(m, &b[STAGING], &b[WEIGHTS], whole));
    memset(ports->mapped, 0, (size_t)ports->size);
    return HWEXPORT_OK;
}

static hwexport_status reset_states(Model *m) {
    for (const State *s = m->states; s < m->states + m->state_count; s++) {
        VkBufferCopy span = {s->span.dstOffset, s->span.dstOffset, s->span.size};
        unsigned char *bytes = m->buffers[m->staged ? STAGING : ARENA].mapped + span.dstOffset;
        for (VkDeviceSize i = 0; i < span.size; i++)
            bytes[i] = (unsigned char)((uint64_t)s->initial >> 8 * i % (VkDeviceSize)s->bits);
        if (m->staged) TRY(copy_now(m, &m->buffers[STAGING], &m->buffers[ARENA], span));
    }
    return HWEXPORT_OK;
}
