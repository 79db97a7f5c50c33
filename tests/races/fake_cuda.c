/* Stands in for both libcuda and libsanitizer-public, with the real headers' types. GPU memory is host memory.
   It runs no kernel: it prints the launches, and calls the subscriber back as the Sanitizer API does. */
#include <sanitizer.h>
#include <generated_cuda_meta.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTEXT ((CUcontext)0xc0)
#define MODULE ((CUmodule)0xd0)
#define KERNEL_START 0x7000

static Sanitizer_CallbackFunc subscriber;
static char enabled[SANITIZER_CB_DOMAIN_SIZE][1024];
static const void *launch_data;
static CUstream capturing;
static unsigned long long context_id = 1;

static void call_back(Sanitizer_CallbackDomain domain, Sanitizer_CallbackId id, const void *data) {
  if (enabled[domain][id]) subscriber(NULL, domain, id, data);
}

SanitizerResult sanitizerSubscribe(Sanitizer_SubscriberHandle *handle, Sanitizer_CallbackFunc callback, void *data) {
  subscriber = callback;
  return 0;
}
SanitizerResult sanitizerEnableCallback(uint32_t enable, Sanitizer_SubscriberHandle handle,
                                        Sanitizer_CallbackDomain domain, Sanitizer_CallbackId id) {
  enabled[domain][id] = enable;
  return 0;
}
SanitizerResult sanitizerUnsubscribe(Sanitizer_SubscriberHandle handle) { return 0; }
SanitizerResult sanitizerAddPatches(const void *image, CUcontext context) { return context != CONTEXT; }
SanitizerResult sanitizerPatchInstructions(const Sanitizer_InstructionId id, CUmodule module, const char *name) {
  return id != SANITIZER_INSTRUCTION_GLOBAL_MEMORY_ACCESS;
}
SanitizerResult sanitizerPatchModule(CUmodule module) { return module != MODULE || puts("patch") < 0; }
SanitizerResult sanitizerUnpatchModule(CUmodule module) { return module != MODULE || puts("unpatch") < 0; }
SanitizerResult sanitizerGetFunctionPcAndSize(CUmodule module, const char *name, uint64_t *pc, uint64_t *size) {
  *pc = KERNEL_START;
  return 0;
}
SanitizerResult sanitizerMemcpyHostToDeviceAsync(void *dst, void *src, size_t count, Sanitizer_StreamHandle stream) {
  memcpy(dst, src, count);
  return 0;
}
SanitizerResult sanitizerSetLaunchCallbackData(Sanitizer_LaunchHandle launch, CUfunction kernel,
                                               Sanitizer_StreamHandle stream, const void *data) {
  launch_data = data;
  return launch != (Sanitizer_LaunchHandle)0xe0;
}

static int succeed(void) { return 0; }
static int get_context(CUcontext *context) { return *context = CONTEXT, 0; }
static int get_stream_context(CUstream stream, CUcontext *context) { return get_context(context); }
static int get_name(const char **name, const char *kernel) { return *name = kernel, 0; }
static int get_id(CUcontext context, unsigned long long *id) { return *id = context_id, 0; }
static int get_device(CUdevice *device) { return *device = 0; }
static int get_attribute(int *value, CUdevice_attribute attribute) {
  return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, 0;
}
static int is_capturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = stream == capturing, 0; }
static int exchange_mode(CUstreamCaptureMode *mode) { return *mode = CU_STREAM_CAPTURE_MODE_GLOBAL, 0; }
static int copy(void *dst, const void *src, size_t count) { return memcpy(dst, src, count), 0; }
static int set(void *dst, unsigned char value, size_t count) { return memset(dst, value, count), 0; }
static int hold(CUfunction f, int gx, int gy, int gz, int bx, int by, int bz, int shared, CUstream stream,
                uint64_t **arguments) {
  return printf("hold %p for %lu ns%s\n", stream, *arguments[0], *arguments[1] ? " in a graph" : "") < 0;
}

int allocate(CUdeviceptr *address, size_t size) {
  CUresult result = CUDA_SUCCESS;
  cuMemAlloc_v2_params parameters = {address, size};
  Sanitizer_CallbackData call = {SANITIZER_API_EXIT, "cuMemAlloc_v2", &parameters, &result};
  *address = (CUdeviceptr)calloc(size, 1);
  call_back(SANITIZER_CB_DOMAIN_DRIVER_API, SANITIZER_CBID_DRIVER_API_cuMemAlloc_v2, &call);
  return 0;
}

void reset_context(void) { ++context_id; }

void capture(CUstream stream) { capturing = stream; }

void load_module(const char *cubin, size_t size) {
  Sanitizer_ResourceModuleData loaded = {.context = CONTEXT, .module = MODULE, .cubinSize = size, .pCubin = cubin};
  call_back(SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_MODULE_LOADED, &loaded);
}

/* Returns the data that the launch's patches would get. */
const void *launch(const char *name, CUstream stream) {
  CUlaunchConfig config = {.hStream = stream};
  cuLaunchKernelEx_params parameters = {&config, (CUfunction)name};
  Sanitizer_CallbackData call = {SANITIZER_API_ENTER, "cuLaunchKernelEx", &parameters};
  Sanitizer_LaunchData data = {.context = CONTEXT, .module = MODULE, .functionName = name, .hLaunch = (void *)0xe0};
  launch_data = NULL;
  call_back(SANITIZER_CB_DOMAIN_DRIVER_API, SANITIZER_CBID_DRIVER_API_cuLaunchKernelEx, &call);
  call_back(SANITIZER_CB_DOMAIN_LAUNCH, SANITIZER_CBID_LAUNCH_BEGIN, &data);
  printf("launch %s\n", name);
  return launch_data;
}

#undef cuGetProcAddress
int cuGetProcAddress_v2_(const char *name, void **function) __asm__("cuGetProcAddress_v2");
int cuGetProcAddress_v2_(const char *name, void **function) {
  struct { const char *name; void *function; } known[] = {
      {"cuCtxGetCurrent", get_context}, {"cuStreamGetCtx", get_stream_context}, {"cuCtxGetDevice", get_device},
      {"cuDeviceGetAttribute", get_attribute}, {"cuStreamIsCapturing", is_capturing}, {"cuMemAlloc", allocate},
      {"cuMemcpyHtoDAsync", copy}, {"cuMemcpyDtoH", copy}, {"cuMemsetD8Async", set}, {"cuLaunchKernel", hold},
      {"cuThreadExchangeStreamCaptureMode", exchange_mode}, {"cuFuncGetName", get_name},
      {"cuCtxGetId", get_id}};
  *function = succeed;
  for (size_t index = 0; index < sizeof known / sizeof *known; ++index)
    if (!strcmp(name, known[index].name)) *function = known[index].function;
  return 0;
}
