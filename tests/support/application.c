/* An application with its own device, queue and buffers, and with the export compiled in.
 *
 *     application INPUT OUTPUT
 *
 * The files hold batches of float32. Its own commands copy each one to and from buffers that only
 * the device sees, with no barrier or fence between them and the model's. */
#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan.h>

#include "hwexport.h"

#define CHECK(holds) ((holds) ? (void)0 : (printf("line %d failed\n", __LINE__), exit(1)))
#define INFO(Type, name, TYPE) Type name = {.sType = VK_STRUCTURE_TYPE_##TYPE}

enum { FRAMES = 2 };
hwexport_reader read_model;
static hwexport_vulkan vulkan;

typedef struct {
    VkBuffer handle;
    VkDeviceMemory memory;
    char *mapped;
} Buffer;

static Buffer create_buffer(size_t size, VkMemoryPropertyFlags flags) {
    Buffer b = {0};
    void *mapped = NULL;
    VkMemoryRequirements needs;
    VkPhysicalDeviceMemoryProperties memory;
    INFO(VkBufferCreateInfo, info, BUFFER_CREATE_INFO);
    INFO(VkMemoryAllocateInfo, request, MEMORY_ALLOCATE_INFO);
    info.size = size;
    info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                 VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    CHECK(!vkCreateBuffer(vulkan.device, &info, NULL, &b.handle));
    vkGetBufferMemoryRequirements(vulkan.device, b.handle, &needs);
    vkGetPhysicalDeviceMemoryProperties(vulkan.physical_device, &memory);
    while (!(needs.memoryTypeBits >> request.memoryTypeIndex & 1) ||
           (memory.memoryTypes[request.memoryTypeIndex].propertyFlags & flags) != flags)
        CHECK(++request.memoryTypeIndex < memory.memoryTypeCount);
    request.allocationSize = needs.size;
    CHECK(!vkAllocateMemory(vulkan.device, &request, NULL, &b.memory));
    CHECK(!vkBindBufferMemory(vulkan.device, b.handle, b.memory, 0));
    if (flags & VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT)
        CHECK(!vkMapMemory(vulkan.device, b.memory, 0, size, 0, &mapped));
    b.mapped = mapped;
    return b;
}

/* On a GPU if there is one, with the feature that the gpu profile needs. */
static void create_device(void) {
    const float priority = 1;
    VkPhysicalDevice devices[16];
    VkPhysicalDeviceProperties properties;
    uint32_t count = 16;
    INFO(VkApplicationInfo, application, APPLICATION_INFO);
    INFO(VkInstanceCreateInfo, instance, INSTANCE_CREATE_INFO);
    INFO(VkDeviceQueueCreateInfo, queue, DEVICE_QUEUE_CREATE_INFO);
    INFO(VkDeviceCreateInfo, device, DEVICE_CREATE_INFO);
    INFO(VkPhysicalDeviceVulkan13Features, features, PHYSICAL_DEVICE_VULKAN_1_3_FEATURES);
    application.apiVersion = VK_API_VERSION_1_3;
    instance.pApplicationInfo = &application;
    CHECK(!vkCreateInstance(&instance, NULL, &vulkan.instance));
    CHECK(vkEnumeratePhysicalDevices(vulkan.instance, &count, devices) >= 0 && count);
    do vkGetPhysicalDeviceProperties(vulkan.physical_device = devices[--count], &properties);
    while (count && properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU);
    features.shaderIntegerDotProduct = VK_TRUE;
    queue.queueCount = device.queueCreateInfoCount = 1;
    queue.pQueuePriorities = &priority;
    device.pQueueCreateInfos = &queue;
    device.pNext = &features;
    CHECK(!vkCreateDevice(vulkan.physical_device, &device, NULL, &vulkan.device));
    vkGetDeviceQueue(vulkan.device, 0, 0, &vulkan.queue);
}

static void submit_copy(VkCommandPool pool, Buffer source, Buffer target, size_t offset, size_t size) {
    VkCommandBuffer commands;
    VkBufferCopy span = {offset, offset, size};
    INFO(VkCommandBufferAllocateInfo, request, COMMAND_BUFFER_ALLOCATE_INFO);
    INFO(VkCommandBufferBeginInfo, begin, COMMAND_BUFFER_BEGIN_INFO);
    INFO(VkMemoryBarrier, shown, MEMORY_BARRIER);
    INFO(VkSubmitInfo, info, SUBMIT_INFO);
    request.commandPool = pool;
    request.commandBufferCount = info.commandBufferCount = 1;
    CHECK(!vkAllocateCommandBuffers(vulkan.device, &request, &commands));
    CHECK(!vkBeginCommandBuffer(commands, &begin));
    vkCmdCopyBuffer(commands, source.handle, target.handle, 1, &span);
    shown.srcAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT;
    shown.dstAccessMask = VK_ACCESS_HOST_READ_BIT;
    vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                         &shown, 0, NULL, 0, NULL);
    CHECK(!vkEndCommandBuffer(commands));
    info.pCommandBuffers = &commands;
    CHECK(!vkQueueSubmit(vulkan.queue, 1, &info, VK_NULL_HANDLE));
}

int main(int argc, char **argv) {
    static const char *const features[] = {"shaderIntegerDotProduct", NULL};
    hwexport_config config = {.size = sizeof config, .read = read_model, .vulkan = &vulkan};
    hwexport_buffer places[2][FRAMES];
    hwexport_format formats[2] = {{.buffers = places[0]}, {.buffers = places[1]}};
    hwexport_model *model;
    Buffer buffers[2];
    size_t bytes[2], pitch, frame;
    FILE *in, *out;
    VkCommandPool pool;
    INFO(VkCommandPoolCreateInfo, pool_info, COMMAND_POOL_CREATE_INFO);
    CHECK(argc == 3 && (in = fopen(argv[1], "rb")) && (out = fopen(argv[2], "wb")));
    create_device();
    CHECK(!vkCreateCommandPool(vulkan.device, &pool_info, NULL, &pool));

    CHECK(hwexport_open(&config, &model) == HWEXPORT_ERROR_FEATURE);
    vulkan.features = features;
    CHECK(hwexport_open(&config, &model) == HWEXPORT_OK);
    bytes[0] = 4 * hwexport_input(model, 0)->elements;
    bytes[1] = 4 * hwexport_output(model, 0)->elements;
    pitch = (bytes[0] + bytes[1]) / 256 * 256 + 256;
    buffers[0] = create_buffer(2 * FRAMES * pitch, VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                                                       VK_MEMORY_PROPERTY_HOST_COHERENT_BIT);
    buffers[1] = create_buffer(2 * FRAMES * pitch, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    for (size_t i = 0; i < 2 * FRAMES; i++)
        places[i / FRAMES][i % FRAMES] = (hwexport_buffer){buffers[1].handle, i * pitch};
    places[0][1].offset += 2;
    CHECK(hwexport_prepare(model, FRAMES, &formats[0], &formats[1]) == HWEXPORT_ERROR_PORT);
    places[0][1].offset -= 2;
    CHECK(hwexport_prepare(model, FRAMES, &formats[0], &formats[1]) == HWEXPORT_OK);
    CHECK(!hwexport_input_array(model, 0, 0).data);

    do {
        for (frame = 0; frame < FRAMES; frame++) {
            if (!fread(buffers[0].mapped + frame * pitch, bytes[0], 1, in)) break;
            submit_copy(pool, buffers[0], buffers[1], frame * pitch, bytes[0]);
            CHECK(hwexport_submit(model, frame) == HWEXPORT_OK);
            submit_copy(pool, buffers[1], buffers[0], (FRAMES + frame) * pitch, bytes[1]);
        }
        CHECK(!vkQueueWaitIdle(vulkan.queue));
        for (size_t i = 0; i < frame; i++) {
            CHECK(hwexport_wait(model, i, 0) == HWEXPORT_OK);
            CHECK(fwrite(buffers[0].mapped + (FRAMES + i) * pitch, bytes[1], 1, out));
        }
    } while (frame == FRAMES);

    hwexport_destroy(model);
    vkDestroyCommandPool(vulkan.device, pool, NULL);
    for (int i = 0; i < 2; i++) {
        vkDestroyBuffer(vulkan.device, buffers[i].handle, NULL);
        vkFreeMemory(vulkan.device, buffers[i].memory, NULL);
    }
    vkDestroyDevice(vulkan.device, NULL);
    vkDestroyInstance(vulkan.instance, NULL);
    return fclose(in) || fclose(out);
}
