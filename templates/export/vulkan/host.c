// The Vulkan calls that a manifest needs, and no more. run.py builds this and drives it.
//
// It is an example: all memory is host-visible, nothing is freed, and a failure ends the process.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#define MOST 64 // devices, queue families, bindings or specialisation constants
#define CHECK(call) require((call) == VK_SUCCESS, #call " failed")
#define INFO(type, ...) {.sType = VK_STRUCTURE_TYPE_##type, __VA_ARGS__}

typedef struct {
    void *mapped;
    VkBuffer handle;
} buffer;

typedef struct {
    VkPipeline handle;
    VkPipelineLayout layout;
    VkDescriptorSetLayout set_layout;
    uint32_t count;
    VkDescriptorSetLayoutBinding bindings[MOST];
} pipeline;

static VkPhysicalDevice physical;
static VkDevice device;
static VkQueue queue;
static VkCommandBuffer commands;

static void require(int condition, const char *problem) {
    if (condition) return;
    fprintf(stderr, "host.c: %s\n", problem);
    exit(1);
}

// `wanted` holds the names of the manifest's features and extensions. Only those are enabled.
void host_open(uint32_t number, const char *wanted, uint32_t storage_buffers) {
    VkApplicationInfo application = INFO(APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_1);
    VkInstanceCreateInfo instance_info =
        INFO(INSTANCE_CREATE_INFO, .pApplicationInfo = &application);
    VkInstance instance;
    CHECK(vkCreateInstance(&instance_info, NULL, &instance));
    VkPhysicalDevice devices[MOST];
    uint32_t count = MOST;
    CHECK(vkEnumeratePhysicalDevices(instance, &count, devices));
    require(number < count, "there is no such device");
    physical = devices[number];
    VkPhysicalDeviceProperties properties;
    vkGetPhysicalDeviceProperties(physical, &properties);
    require(properties.limits.maxPerStageDescriptorStorageBuffers >= storage_buffers,
            "the device's maxPerStageDescriptorStorageBuffers is too low");

    VkQueueFamilyProperties families[MOST];
    uint32_t family = 0;
    count = MOST;
    vkGetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
    while (family < count && !(families[family].queueFlags & VK_QUEUE_COMPUTE_BIT)) family++;
    require(family < count, "the device has no compute queue");

#define WANTED(name) .name = strstr(wanted, #name) != NULL
    VkPhysicalDevice8BitStorageFeatures bytes =
        INFO(PHYSICAL_DEVICE_8BIT_STORAGE_FEATURES, WANTED(storageBuffer8BitAccess));
    VkPhysicalDevice16BitStorageFeatures halves =
        INFO(PHYSICAL_DEVICE_16BIT_STORAGE_FEATURES, WANTED(storageBuffer16BitAccess),
             .pNext = bytes.storageBuffer8BitAccess ? &bytes : NULL);
    VkPhysicalDeviceFeatures core = {WANTED(shaderInt16), WANTED(shaderInt64),
                                     WANTED(shaderFloat64)};
    const char *known[] = {"VK_KHR_8bit_storage", "VK_KHR_shader_float_controls"}, *extensions[2];
    count = 0;
    for (int i = 0; i < 2; i++)
        if (strstr(wanted, known[i])) extensions[count++] = known[i];

    const float priority = 1;
    VkDeviceQueueCreateInfo queue_info = INFO(DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = family,
                                              .queueCount = 1, .pQueuePriorities = &priority);
    VkDeviceCreateInfo device_info =
        INFO(DEVICE_CREATE_INFO, .pNext = &halves, .pEnabledFeatures = &core,
             .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue_info,
             .enabledExtensionCount = count, .ppEnabledExtensionNames = extensions);
    require(vkCreateDevice(physical, &device_info, NULL, &device) == VK_SUCCESS,
            "the device lacks something that the call requires");
    vkGetDeviceQueue(device, family, 0, &queue);

    VkCommandPoolCreateInfo pool_info = INFO(COMMAND_POOL_CREATE_INFO, .queueFamilyIndex = family);
    VkCommandPool pool;
    CHECK(vkCreateCommandPool(device, &pool_info, NULL, &pool));
    VkCommandBufferAllocateInfo request =
        INFO(COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool, .commandBufferCount = 1);
    CHECK(vkAllocateCommandBuffers(device, &request, &commands));
    VkCommandBufferBeginInfo begin = INFO(COMMAND_BUFFER_BEGIN_INFO, .flags = 0);
    CHECK(vkBeginCommandBuffer(commands, &begin));
}

void host_buffer(buffer *made, uint64_t size) {
    const VkBufferUsageFlags usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                     VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT |
                                     VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    VkBufferCreateInfo info = INFO(BUFFER_CREATE_INFO, .size = size, .usage = usage);
    CHECK(vkCreateBuffer(device, &info, NULL, &made->handle));
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device, made->handle, &needs);
    VkPhysicalDeviceMemoryProperties offered;
    vkGetPhysicalDeviceMemoryProperties(physical, &offered);
    const VkMemoryPropertyFlags flags =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    uint32_t type = 0; // Vulkan promises that there is one
    while (!(needs.memoryTypeBits >> type & 1) ||
           (offered.memoryTypes[type].propertyFlags & flags) != flags)
        type++;
    VkMemoryAllocateInfo request =
        INFO(MEMORY_ALLOCATE_INFO, .allocationSize = needs.size, .memoryTypeIndex = type);
    VkDeviceMemory memory;
    CHECK(vkAllocateMemory(device, &request, NULL, &memory));
    CHECK(vkBindBufferMemory(device, made->handle, memory, 0));
    CHECK(vkMapMemory(device, memory, 0, VK_WHOLE_SIZE, 0, &made->mapped));
}

// `bindings` has pairs of a number and a VkDescriptorType, and `constants` of an id and a value.
pipeline *host_pipeline(const uint32_t *code, size_t code_bytes, const uint32_t *bindings,
                        uint32_t binding_count, const uint32_t *constants,
                        uint32_t constant_count) {
    pipeline *made = calloc(1, sizeof *made);
    require(made && binding_count <= MOST && constant_count <= MOST, "the pipeline is too large");
    made->count = binding_count;
    for (uint32_t i = 0; i < binding_count; i++)
        made->bindings[i] = (VkDescriptorSetLayoutBinding){bindings[2 * i], bindings[2 * i + 1], 1,
                                                           VK_SHADER_STAGE_COMPUTE_BIT, NULL};
    VkDescriptorSetLayoutCreateInfo set_info =
        INFO(DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = binding_count,
             .pBindings = made->bindings);
    CHECK(vkCreateDescriptorSetLayout(device, &set_info, NULL, &made->set_layout));
    VkPipelineLayoutCreateInfo layout_info =
        INFO(PIPELINE_LAYOUT_CREATE_INFO, .setLayoutCount = 1, .pSetLayouts = &made->set_layout);
    CHECK(vkCreatePipelineLayout(device, &layout_info, NULL, &made->layout));

    VkSpecializationMapEntry entries[MOST];
    for (uint32_t i = 0; i < constant_count; i++)
        entries[i] = (VkSpecializationMapEntry){constants[2 * i], 8 * i + 4, 4};
    VkSpecializationInfo specialisation = {constant_count, entries, 8 * constant_count, constants};
    VkShaderModuleCreateInfo module_info =
        INFO(SHADER_MODULE_CREATE_INFO, .codeSize = code_bytes, .pCode = code);
    VkShaderModule module;
    CHECK(vkCreateShaderModule(device, &module_info, NULL, &module));
    VkPipelineShaderStageCreateInfo stage =
        INFO(PIPELINE_SHADER_STAGE_CREATE_INFO, .stage = VK_SHADER_STAGE_COMPUTE_BIT,
             .module = module, .pName = "main", .pSpecializationInfo = &specialisation);
    VkComputePipelineCreateInfo info =
        INFO(COMPUTE_PIPELINE_CREATE_INFO, .stage = stage, .layout = made->layout);
    CHECK(vkCreateComputePipelines(device, VK_NULL_HANDLE, 1, &info, NULL, &made->handle));
    return made;
}

// `bound` is in the order of the pipeline's bindings.
void host_dispatch(const pipeline *with, const VkDescriptorBufferInfo *bound, uint32_t x,
                   uint32_t y, uint32_t z) {
    VkDescriptorPoolSize sizes[] = {{VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER, 1},
                                    {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, with->count}};
    VkDescriptorPoolCreateInfo pool_info =
        INFO(DESCRIPTOR_POOL_CREATE_INFO, .maxSets = 1, .poolSizeCount = 2, .pPoolSizes = sizes);
    VkDescriptorPool pool;
    CHECK(vkCreateDescriptorPool(device, &pool_info, NULL, &pool));
    VkDescriptorSetAllocateInfo request =
        INFO(DESCRIPTOR_SET_ALLOCATE_INFO, .descriptorPool = pool, .descriptorSetCount = 1,
             .pSetLayouts = &with->set_layout);
    VkDescriptorSet set;
    CHECK(vkAllocateDescriptorSets(device, &request, &set));
    for (uint32_t i = 0; i < with->count; i++) {
        VkWriteDescriptorSet write =
            INFO(WRITE_DESCRIPTOR_SET, .dstSet = set, .dstBinding = with->bindings[i].binding,
                 .descriptorCount = 1, .descriptorType = with->bindings[i].descriptorType,
                 .pBufferInfo = &bound[i]);
        vkUpdateDescriptorSets(device, 1, &write, 0, NULL);
    }
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, with->handle);
    vkCmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, with->layout, 0, 1, &set, 0,
                            NULL);
    vkCmdDispatch(commands, x, y, z);
}

void host_fill(const buffer *target, uint32_t word) {
    vkCmdFillBuffer(commands, target->handle, 0, VK_WHOLE_SIZE, word);
}

#define WORK (VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT)
#define WRITES (VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT)

static void barrier_before(VkPipelineStageFlags stages, VkAccessFlags accesses) {
    VkMemoryBarrier barrier =
        INFO(MEMORY_BARRIER, .srcAccessMask = WRITES, .dstAccessMask = accesses);
    vkCmdPipelineBarrier(commands, WORK, stages, 0, 1, &barrier, 0, NULL, 0, NULL);
}

void host_barrier(void) { barrier_before(WORK, WRITES | VK_ACCESS_SHADER_READ_BIT); }

// Runs the commands and waits. The host may then read the buffers.
void host_submit(void) {
    barrier_before(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
    CHECK(vkEndCommandBuffer(commands));
    VkSubmitInfo submit = INFO(SUBMIT_INFO, .commandBufferCount = 1, .pCommandBuffers = &commands);
    CHECK(vkQueueSubmit(queue, 1, &submit, VK_NULL_HANDLE));
    CHECK(vkQueueWaitIdle(queue));
}
