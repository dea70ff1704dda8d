/* ---- The device ---- */

static int listed(const VkExtensionProperties *list, uint32_t count, const char *name) {
    while (count--)
        if (!strcmp(list[count].extensionName, name)) return 1;
    return 0;
}

static hwexport_status create_instance(Model *m) {
    const char *portability = "VK_KHR_portability_enumeration"; /* MoltenVK hides without it */
    VkExtensionProperties *extensions;
    uint32_t count;
    INFO(VkApplicationInfo, application, APPLICATION_INFO);
    INFO(VkInstanceCreateInfo, info, INSTANCE_CREATE_INFO);
    VK(vkEnumerateInstanceExtensionProperties(NULL, &count, NULL));
    REQUIRE(extensions = allocate(m, count, sizeof *extensions), MEMORY);
    VK(vkEnumerateInstanceExtensionProperties(NULL, &count, extensions));
    application.pEngineName = "hwexport";
    application.apiVersion = VK_API_VERSION_1_3;
    info.pApplicationInfo = &application;
    info.flags = info.enabledExtensionCount = (uint32_t)listed(extensions, count, portability);
    info.ppEnabledExtensionNames = &portability;
    return translated(vkCreateInstance(&info, NULL, &m->instance));
}

static int is_wanted(const char *wanted, uint32_t index, const char *name) {
    if (!wanted[strspn(wanted, "0123456789")]) return *wanted && strtoul(wanted, NULL, 10) == index;
    for (; *name; name++) {
        size_t i = 0;
        while (wanted[i] && tolower((unsigned char)wanted[i]) == tolower((unsigned char)name[i])) i++;
        if (!wanted[i]) return 1;
    }
    return 0;
}

/* The best kind's newest driver. */
static hwexport_status choose_device(Model *m, const char *wanted) {
    static const uint64_t merit[] = {0, 3, 4, 2, 1}; /* other, integrated, discrete, virtual, CPU */
    VkPhysicalDevice devices[MAX_DEVICES];
    uint32_t count = MAX_DEVICES;
    uint64_t best = 0;
    REQUIRE(vkEnumeratePhysicalDevices(m->instance, &count, devices) >= 0, NO_DEVICE);
    for (uint32_t i = 0; i < count; i++) {
        VkPhysicalDeviceProperties p;
        vkGetPhysicalDeviceProperties(devices[i], &p);
        uint64_t score = merit[(unsigned)p.deviceType < 5 ? p.deviceType : 0] << 32 | p.apiVersion;
        if (p.apiVersion >= VK_API_VERSION_1_1 && score > best &&
            (!wanted || is_wanted(wanted, i, p.deviceName)))
            best = score, m->physical = devices[i], m->properties = p;
    }
    return best ? HWEXPORT_OK : HWEXPORT_ERROR_NO_DEVICE;
}

static hwexport_status inspect_device(Model *m) {
    /* Old versions of lavapipe silently cut long loops short. */
    REQUIRE(!flag(member(m->plan, "long_loops")) || m->properties.vendorID != VK_VENDOR_ID_MESA ||
                m->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU ||
                m->properties.apiVersion >= VK_MAKE_API_VERSION(0, 1, 4, 0),
            FEATURE);
    vkGetPhysicalDeviceMemoryProperties(m->physical, &m->memory);
    VK(vkEnumerateDeviceExtensionProperties(m->physical, NULL, &m->extension_count, NULL));
    REQUIRE(m->extensions = allocate(m, m->extension_count, sizeof *m->extensions), MEMORY);
    VK(vkEnumerateDeviceExtensionProperties(m->physical, NULL, &m->extension_count, m->extensions));
    return HWEXPORT_OK;
}

static int needs(const Model *m, const char *feature) {
    for (const char *name = first(member(m->plan, "features")); name; name = next(name))
        if (is(name, feature)) return 1;
    return m->addresses && (!strcmp(feature, "shaderInt64") || !strcmp(feature, "bufferDeviceAddress"));
}

/* VK_KHR_cooperative_matrix is spelled out here, since many systems' headers are older than it. */
enum { MATRIX_FEATURES = 1000506000, MATRIX_PROPERTIES = 1000506001 };
enum { SINT8 = 3, SINT32 = 5, SUBGROUP_SCOPE = 3 };
typedef struct { uint32_t m, n, k, a, b, c, result, saturates, scope; } Matrix;
typedef struct { int type; void *next; Matrix matrix; } MatrixProperties;
typedef VkResult(VKAPI_PTR *MatrixQuery)(VkPhysicalDevice, uint32_t *, MatrixProperties *);

static hwexport_status check_matrix(Model *m) {
    const char *shape = member(member(m->plan, "traits"), "matrix");
    Matrix wanted = {0, 0, 0, SINT8, SINT8, SINT32, SINT32, 0, SUBGROUP_SCOPE};
    MatrixQuery query = (MatrixQuery)vkGetInstanceProcAddr(
        m->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    MatrixProperties *list;
    uint32_t count, i;
    INFO(VkPhysicalDeviceSubgroupProperties, subgroup, PHYSICAL_DEVICE_SUBGROUP_PROPERTIES);
    INFO(VkPhysicalDeviceProperties2, properties, PHYSICAL_DEVICE_PROPERTIES_2);
    wanted.m = (uint32_t)integer(m, member(shape, "m"), 1, 1024);
    wanted.n = (uint32_t)integer(m, member(shape, "n"), 1, 1024);
    wanted.k = (uint32_t)integer(m, member(shape, "k"), 1, 1024);
    properties.pNext = &subgroup;
    vkGetPhysicalDeviceProperties2(m->physical, &properties);
    REQUIRE(query && subgroup.subgroupSize == integer(m, member(shape, "subgroup"), 1, 128), FEATURE);
    VK(query(m->physical, &count, NULL));
    REQUIRE(list = allocate(m, count, sizeof *list), MEMORY);
    for (i = 0; i < count; i++) list[i].type = MATRIX_PROPERTIES;
    VK(query(m->physical, &count, list));
    for (i = 0; i < count; i++)
        if (!memcmp(&list[i].matrix, &wanted, sizeof wanted)) return HWEXPORT_OK;
    return HWEXPORT_ERROR_FEATURE;
}

static hwexport_status create_device(Model *m) {
    /* Each structure of features is a list of flags after the usual two fields. */
    typedef struct { VkStructureType sType; void *pNext; VkBool32 flags[4]; } Features;
    static const struct { int type; uint32_t since; const char *extension, *names[2]; } groups[] = {
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_BUFFER_DEVICE_ADDRESS_FEATURES, VK_API_VERSION_1_2, "",
         {"bufferDeviceAddress", ""}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES, VK_API_VERSION_1_2, "",
         {"", "shaderInt8"}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES, VK_API_VERSION_1_2, "",
         {"vulkanMemoryModel", ""}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES, VK_API_VERSION_1_3, "",
         {"subgroupSizeControl", "computeFullSubgroups"}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES, VK_API_VERSION_1_3,
         "VK_KHR_shader_integer_dot_product", {"shaderIntegerDotProduct", ""}},
        {MATRIX_FEATURES, UINT32_MAX, "VK_KHR_cooperative_matrix", {"cooperativeMatrix", ""}},
    };
    enum { GROUPS = sizeof groups / sizeof *groups };
    Features chain[GROUPS];
    VkPhysicalDeviceFeatures core = {0};
    VkQueueFamilyProperties *families;
    const char *extensions[GROUPS + 1] = {"VK_KHR_portability_subset"};
    const float priority = 1;
    uint32_t count;
    INFO(VkDeviceQueueCreateInfo, queue, DEVICE_QUEUE_CREATE_INFO);
    INFO(VkDeviceCreateInfo, info, DEVICE_CREATE_INFO);
    void *head = NULL;

    info.enabledExtensionCount = (uint32_t)listed(m->extensions, m->extension_count, extensions[0]);
    for (size_t i = 0; i < GROUPS; i++) {
        Features wanted = {(VkStructureType)groups[i].type, head, {0}};
        int extended = listed(m->extensions, m->extension_count, groups[i].extension);
        for (size_t k = 0; k < 2; k++) wanted.flags[k] = (VkBool32)needs(m, groups[i].names[k]);
        if (!wanted.flags[0] && !wanted.flags[1]) continue;
        REQUIRE(extended || m->properties.apiVersion >= groups[i].since, FEATURE);
        if (extended) extensions[info.enabledExtensionCount++] = groups[i].extension;
        chain[i] = wanted;
        head = &chain[i];
    }
    if (needs(m, "cooperativeMatrix")) TRY(check_matrix(m));
    core.shaderInt64 = (VkBool32)needs(m, "shaderInt64");
    core.shaderFloat64 = (VkBool32)needs(m, "shaderFloat64");

    vkGetPhysicalDeviceQueueFamilyProperties(m->physical, &count, NULL);
    REQUIRE(families = allocate(m, count, sizeof *families), MEMORY);
    vkGetPhysicalDeviceQueueFamilyProperties(m->physical, &count, families);
    while (!(families[queue.queueFamilyIndex].queueFlags & VK_QUEUE_COMPUTE_BIT))
        REQUIRE(++queue.queueFamilyIndex < count, FEATURE);
    queue.queueCount = 1;
    queue.pQueuePriorities = &priority;
    info.pNext = head;
    info.queueCreateInfoCount = 1;
    info.pQueueCreateInfos = &queue;
    info.ppEnabledExtensionNames = extensions;
    info.pEnabledFeatures = &core;
    VK(vkCreateDevice(m->physical, &info, NULL, &m->device));
    vkGetDeviceQueue(m->device, queue.queueFamilyIndex, 0, &m->queue);
    m->queue_family = queue.queueFamilyIndex;
    return HWEXPORT_OK;
}

static hwexport_status open_device(Model *m, const char *wanted) {
    TRY(create_instance(m));
    TRY(choose_device(m, wanted));
    TRY(inspect_device(m));
    return create_device(m);
}

static int is_enabled(const hwexport_vulkan *given, const char *feature) {
    for (const char *const *name = given->features; name && *name; name++)
        if (!strcmp(*name, feature)) return 1;
    return 0;
}

static hwexport_status borrow_device(Model *m, const hwexport_vulkan *given) {
    VkQueueFamilyProperties *families;
    uint32_t count;
    REQUIRE(given->instance && given->physical_device && given->device && given->queue, ARGUMENT);
    m->is_borrowed = 1;
    m->instance = given->instance;
    m->physical = given->physical_device;
    vkGetPhysicalDeviceProperties(m->physical, &m->properties);
    REQUIRE(m->properties.apiVersion >= VK_API_VERSION_1_1, NO_DEVICE);
    vkGetPhysicalDeviceQueueFamilyProperties(m->physical, &count, NULL);
    REQUIRE(families = allocate(m, count, sizeof *families), MEMORY);
    vkGetPhysicalDeviceQueueFamilyProperties(m->physical, &count, families);
    REQUIRE(given->queue_family < count, ARGUMENT);
    REQUIRE(families[given->queue_family].queueFlags & VK_QUEUE_COMPUTE_BIT, FEATURE);
    TRY(inspect_device(m));
    for (const char *listing = first(member(m->plan, "features")); listing; listing = next(listing)) {
        const char *name = string(m, listing);
        REQUIRE(name, MEMORY);
        REQUIRE(is_enabled(given, name), FEATURE);
    }
    if (m->addresses)
        REQUIRE(is_enabled(given, "shaderInt64") && is_enabled(given, "bufferDeviceAddress"), FEATURE);
    if (needs(m, "cooperativeMatrix")) TRY(check_matrix(m));
    m->device = given->device;
    m->queue = given->queue;
    m->queue_family = given->queue_family;
    return HWEXPORT_OK;
}

static hwexport_status create_command_pool(Model *m) {
    INFO(VkCommandPoolCreateInfo, pool, COMMAND_POOL_CREATE_INFO);
    pool.queueFamilyIndex = m->queue_family;
    return translated(vkCreateCommandPool(m->device, &pool, NULL, &m->command_pool));
}
