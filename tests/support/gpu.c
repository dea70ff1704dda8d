/* Makes the software driver look like a GPU with faults, to either host. It takes the place of the
 * loader's functions of the same names. The kernels still run, but time is simulated: the clock
 * advances by the work in each submission, and a watchdog loses the device if that is too long. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>
#include <vulkan/vulkan.h>

/* `Settings` in gpu.py has the same fields. */
struct {
    double workgroup_seconds, byte_seconds, submit_seconds, watchdog_seconds, now, longest;
    int64_t kind, parallel, submissions, lose_at, full_types;
    int64_t type_count, types[32], allocation_count, allocations[8];
    int64_t timestamp_bits, first_tick, code_bytes;
    const uint32_t *code; /* replaces the next kernel that is loaded */
} settings;

enum { MAX_BUFFERS = 4096 };
static struct { VkCommandBuffer commands; double seconds; } work[MAX_BUFFERS];
static VkDevice lost;
static int is_hung;
static double latest_seconds;

static void *real(const char *name) { return dlsym(dlopen("libvulkan.so.1", RTLD_NOW), name); }
#define REAL(name) (__extension__(PFN_##name) real(#name))

static double *seconds_of(VkCommandBuffer commands) {
    int i = 0;
    while (work[i].commands && work[i].commands != commands) i++;
    work[i].commands = commands;
    return &work[i].seconds;
}

int simulated_clock(clockid_t which, struct timespec *now) {
    (void)which;
    now->tv_sec = (time_t)settings.now;
    now->tv_nsec = (long)((settings.now - (double)now->tv_sec) * 1e9);
    return 0;
}

void vkGetPhysicalDeviceProperties(VkPhysicalDevice device, VkPhysicalDeviceProperties *found) {
    REAL(vkGetPhysicalDeviceProperties)(device, found);
    found->deviceType = (VkPhysicalDeviceType)settings.kind;
    found->limits.timestampPeriod = 1000;
}

void vkGetPhysicalDeviceQueueFamilyProperties(VkPhysicalDevice device, uint32_t *count,
                                              VkQueueFamilyProperties *found) {
    REAL(vkGetPhysicalDeviceQueueFamilyProperties)(device, count, found);
    if (found) found->timestampValidBits = (uint32_t)settings.timestamp_bits;
}

/* Each query is 100 ticks after the one before. */
VkResult vkGetQueryPoolResults(VkDevice device, VkQueryPool pool, uint32_t first, uint32_t count,
                               size_t size, void *data, VkDeviceSize stride, VkQueryResultFlags flags) {
    VkResult result = REAL(vkGetQueryPoolResults)(device, pool, first, count, size, data, stride, flags);
    uint64_t *ticks = data, mask = UINT64_MAX >> (64 - settings.timestamp_bits);
    for (uint32_t i = 0; i < count; i++) ticks[i] = ((uint64_t)settings.first_tick + 100 * i) & mask;
    return result;
}

void vkGetPhysicalDeviceMemoryProperties(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties *found) {
    REAL(vkGetPhysicalDeviceMemoryProperties)(device, found);
    found->memoryTypeCount = (uint32_t)settings.type_count;
    for (int i = 0; i < settings.type_count; i++)
        found->memoryTypes[i] = (VkMemoryType){(VkMemoryPropertyFlags)settings.types[i], 0};
}

void vkGetBufferMemoryRequirements(VkDevice device, VkBuffer buffer, VkMemoryRequirements *found) {
    REAL(vkGetBufferMemoryRequirements)(device, buffer, found);
    found->memoryTypeBits = (1u << settings.type_count) - 1;
}

VkResult vkAllocateMemory(VkDevice device, const VkMemoryAllocateInfo *info,
                          const VkAllocationCallbacks *allocator, VkDeviceMemory *memory) {
    VkMemoryAllocateInfo request = *info;
    if (settings.full_types >> info->memoryTypeIndex & 1) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
    settings.allocations[settings.allocation_count++ % 8] = settings.types[info->memoryTypeIndex];
    request.memoryTypeIndex = 0;
    return REAL(vkAllocateMemory)(device, &request, allocator, memory);
}

VkResult vkCreateShaderModule(VkDevice device, const VkShaderModuleCreateInfo *info,
                              const VkAllocationCallbacks *allocator, VkShaderModule *module) {
    VkShaderModuleCreateInfo request = *info;
    if (settings.code) request.pCode = settings.code, request.codeSize = (size_t)settings.code_bytes;
    settings.code = NULL;
    return REAL(vkCreateShaderModule)(device, &request, allocator, module);
}

VkResult vkBeginCommandBuffer(VkCommandBuffer commands, const VkCommandBufferBeginInfo *info) {
    *seconds_of(commands) = settings.submit_seconds;
    return REAL(vkBeginCommandBuffer)(commands, info);
}

static void add_workgroups(VkCommandBuffer commands, int64_t count) {
    int64_t waves = (count + settings.parallel - 1) / settings.parallel;
    *seconds_of(commands) += (double)waves * settings.workgroup_seconds;
}

void vkCmdDispatch(VkCommandBuffer commands, uint32_t x, uint32_t y, uint32_t z) {
    add_workgroups(commands, (int64_t)x * y * z);
    REAL(vkCmdDispatch)(commands, x, y, z);
}

void vkCmdDispatchBase(VkCommandBuffer commands, uint32_t x0, uint32_t y0, uint32_t z0, uint32_t x,
                       uint32_t y, uint32_t z) {
    add_workgroups(commands, (int64_t)x * y * z);
    REAL(vkCmdDispatchBase)(commands, x0, y0, z0, x, y, z);
}

void vkCmdCopyBuffer(VkCommandBuffer commands, VkBuffer source, VkBuffer target, uint32_t count,
                     const VkBufferCopy *regions) {
    for (uint32_t i = 0; i < count; i++)
        *seconds_of(commands) += (double)regions[i].size * settings.byte_seconds;
    REAL(vkCmdCopyBuffer)(commands, source, target, count, regions);
}

VkResult vkQueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *info, VkFence fence) {
    double seconds = *seconds_of(info->pCommandBuffers[0]);
    settings.now += latest_seconds = seconds;
    if (seconds > settings.longest) settings.longest = seconds;
    is_hung = ++settings.submissions == settings.lose_at || seconds > settings.watchdog_seconds;
    return REAL(vkQueueSubmit)(queue, count, info, fence);
}

VkResult vkWaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all,
                         uint64_t timeout) {
    if (1e-9 * (double)timeout < latest_seconds) return VK_TIMEOUT;
    VkResult result = REAL(vkWaitForFences)(device, count, fences, all, timeout);
    if (is_hung) lost = device;
    return device == lost ? VK_ERROR_DEVICE_LOST : result;
}

void vkDestroyDevice(VkDevice device, const VkAllocationCallbacks *allocator) {
    if (device == lost) lost = NULL;
    REAL(vkDestroyDevice)(device, allocator);
}
