// The library's entry points, its factories and their providers.
#include "provider.h"

#include <stdarg.h>
#include <stdio.h>

const OrtApi *ort;
const OrtEpApi *ort_plugin;

OrtStatus *refusal(const char *format, ...) {
  char message[4352] = "Ferrule: ";
  const size_t used = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
  return ort->CreateStatus(ORT_EP_FAIL, message);
}

OrtStatus *status_of(ferrule_status status) { return status ? refusal("%s", ferrule_last_error()) : NULL; }

OrtStatus *allocate(void *variable, size_t count, size_t size) {
  *(void **)variable = calloc(count ? count : 1, size);
  return *(void **)variable ? NULL : refusal("out of host memory");
}

// ---- Providers ----

typedef struct Provider {
  OrtEp base;
  const char *name;
  Settings settings;
  bool has_seen_model;
  OrtStatus *refused; // for Compile to return: ONNX Runtime would only log a failure to claim nodes
} Provider;

static const char *provider_name(const OrtEp *provider) { return ((const Provider *)provider)->name; }

static OrtStatus *get_capability(OrtEp *base, const OrtGraph *graph, OrtEpGraphSupportInfo *claims) {
  Provider *provider = (Provider *)base;
  const OrtNode *parent;
  TRY(ort->Graph_GetParentNode(graph, &parent));
  if (!parent && !provider->has_seen_model) provider->refused = settings_check_ranges(&provider->settings, graph);
  provider->has_seen_model |= !parent;
  return claim_nodes(&provider->settings, graph, claims);
}

static void release_groups(OrtEp *provider, OrtNodeComputeInfo **groups, size_t count) {
  (void)provider;
  for (size_t i = 0; i < count; ++i) {
    group_destroy(groups[i]);
    groups[i] = NULL;
  }
}

static OrtStatus *compile(OrtEp *provider, const OrtGraph **graphs, const OrtNode **fused, size_t count,
                          OrtNodeComputeInfo **groups, OrtNode **context_nodes) {
  (void)context_nodes;
  const OrtStatus *refused = ((Provider *)provider)->refused;
  if (refused) return ort->CreateStatus(ORT_EP_FAIL, ort->GetErrorMessage(refused));
  for (size_t i = 0; i < count; ++i) {
    OrtStatus *status = group_create(&((Provider *)provider)->settings, graphs[i], fused[i], &groups[i]);
    if (!status) continue;
    release_groups(provider, groups, i);
    return status;
  }
  return NULL;
}

// ---- Factories ----

typedef struct Factory {
  OrtEpFactory base;
  const char *name;
  OrtMemoryInfo *memory; // of the GPU, or NULL if the provider's tensors are in host memory
} Factory;

static const char *factory_name(const OrtEpFactory *factory) { return ((const Factory *)factory)->name; }

static const char *vendor(const OrtEpFactory *factory) {
  (void)factory;
  return "Ferrule";
}

static uint32_t vendor_id(const OrtEpFactory *factory) { return ((const Factory *)factory)->memory ? NVIDIA : 0; }

static const char *version(const OrtEpFactory *factory) {
  (void)factory;
  return ferrule_version();
}

// ONNX Runtime does not see the GPU in every container, so the CPU stands in for it there.
static OrtStatus *supported_devices(OrtEpFactory *base, const OrtHardwareDevice *const *devices, size_t count,
                                    OrtEpDevice **offered, size_t room, size_t *offered_count) {
  const Factory *factory = (Factory *)base;
  const OrtHardwareDevice *chosen = NULL;
  for (size_t i = 0; i < count; ++i)
    if (!chosen && ort->HardwareDevice_Type(devices[i]) == OrtHardwareDeviceType_CPU) chosen = devices[i];
  for (size_t i = count; factory->memory && i--;)
    if (ort->HardwareDevice_Type(devices[i]) == OrtHardwareDeviceType_GPU &&
        ort->HardwareDevice_VendorId(devices[i]) == NVIDIA)
      chosen = devices[i];
  *offered_count = 0;
  if (!chosen || !room) return NULL;
  TRY(ort_plugin->CreateEpDevice(base, chosen, NULL, NULL, offered));
  *offered_count = 1;
  return factory->memory ? ort_plugin->EpDevice_AddAllocatorInfo(*offered, factory->memory) : NULL;
}

static void release_provider(OrtEpFactory *factory, OrtEp *provider) {
  (void)factory;
  ort->ReleaseKeyValuePairs(((Provider *)provider)->settings.given);
  ort->ReleaseStatus(((Provider *)provider)->refused);
  shape_ranges_free(&((Provider *)provider)->settings.ranges);
  free(provider);
}

static OrtStatus *create_provider(OrtEpFactory *base, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **made) {
  (void)devices, (void)metadata, (void)count;
  const Factory *factory = (Factory *)base;
  Provider *provider;
  TRY(allocate((void *)&provider, 1, sizeof *provider));
  *provider = (Provider){.base = {.ort_version_supported = OLDEST_API,
                                  .GetName = provider_name,
                                  .GetCapability = get_capability,
                                  .Compile = compile,
                                  .ReleaseNodeComputeInfos = release_groups},
                         .name = factory->name,
                         .settings = {.logger = logger, .on_device = factory->memory != NULL}};
  OrtStatus *status = settings_read(&provider->settings, options, factory->name);
  if (status) release_provider(base, &provider->base);
  *made = status ? NULL : &provider->base;
  return status;
}

static OrtStatus *create_allocator(OrtEpFactory *base, const OrtMemoryInfo *memory, const OrtKeyValuePairs *options,
                                   OrtAllocator **allocator) {
  (void)memory, (void)options;
  const Factory *factory = (Factory *)base;
  *allocator = NULL;
  return factory->memory ? gpu_allocator_create(factory->memory, allocator) : NULL;
}

static void release_allocator(OrtEpFactory *factory, OrtAllocator *allocator) {
  (void)factory;
  gpu_allocator_destroy(allocator);
}

static OrtStatus *create_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
  *transfer = ((Factory *)factory)->memory ? gpu_transfer() : NULL;
  return NULL;
}

static bool is_stream_aware(const OrtEpFactory *factory) {
  (void)factory;
  return false;
}

static OrtStatus *create_stream(OrtEpFactory *factory, const OrtMemoryDevice *device, const OrtKeyValuePairs *options,
                                OrtSyncStreamImpl **stream) {
  (void)factory, (void)device, (void)options;
  *stream = NULL;
  return NULL;
}

static OrtStatus *create_factory(const char *name, OrtEpFactory **made) {
  Factory *factory;
  TRY(allocate((void *)&factory, 1, sizeof *factory));
  *factory = (Factory){.base = {.ort_version_supported = OLDEST_API,
                                .GetName = factory_name,
                                .GetVendor = vendor,
                                .GetVendorId = vendor_id,
                                .GetVersion = version,
                                .GetSupportedDevices = supported_devices,
                                .CreateEp = create_provider,
                                .ReleaseEp = release_provider,
                                .CreateAllocator = create_allocator,
                                .ReleaseAllocator = release_allocator,
                                .CreateDataTransfer = create_transfer,
                                .IsStreamAware = is_stream_aware,
                                .CreateSyncStreamForDevice = create_stream},
                       .name = name};
  *made = &factory->base;
  return NULL;
}

FERRULE_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
  ort->ReleaseMemoryInfo(((Factory *)factory)->memory);
  free(factory);
  return NULL;
}

FERRULE_API OrtStatus *CreateEpFactories(const char *registered_as, const OrtApiBase *base, const OrtLogger *logger,
                                         OrtEpFactory **factories, size_t room, size_t *count) {
  (void)registered_as, (void)logger;
  *count = 0;
  ort = base->GetApi(OLDEST_API);
  if (!ort) return base->GetApi(1)->CreateStatus(ORT_EP_FAIL, "Ferrule needs ONNX Runtime 1.24 or later");
  ort_plugin = ort->GetEpApi();
  if (room < 2) return refusal("there is no room for its providers");
  TRY(create_factory("FerruleExecutionProvider", &factories[0]));
  *count = 1;
  if (!ferrule_device_count()) return NULL;
  TRY(create_factory("FerruleCudaExecutionProvider", &factories[1]));
  *count = 2;
  return ort->CreateMemoryInfo_V2("FerruleCuda", OrtMemoryInfoDeviceType_GPU, NVIDIA, 0, OrtDeviceMemoryType_DEFAULT, 0,
                                  OrtDeviceAllocator, &((Factory *)factories[1])->memory);
}
