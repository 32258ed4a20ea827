// The calls that native.go makes. The current context and the capture mode belong
// to a thread, and a goroutine can change threads between two cgo calls, so each
// function here sets them, does its work and puts them back.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>

#include "api.h"

#define PP_FIELD(name, ...) CUresult (*name)(__VA_ARGS__);
static struct { PP_FUNCTIONS(PP_FIELD) } cu;
static void *library;

static void pp_unload(void) {
  if (library) dlclose(library);
  library = NULL;
}

// pp_load returns NULL, or the loader's complaint in why.
static const char *pp_load(char *why, size_t size) {
  library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
#define PP_RESOLVE(name, ...) && (cu.name = dlsym(library, #name))
  if (library PP_FUNCTIONS(PP_RESOLVE)) return NULL;
  snprintf(why, size, "%s", dlerror());
  pp_unload();
  return why;
}

// RELAXED evaluates call in the relaxed capture mode. In the default mode, while any thread
// captures a graph, the driver refuses to query, wait or allocate, and ruins that capture.
#define RELAXED(call) ({ \
    CUstreamCaptureMode mode = (CUstreamCaptureMode)PP_CU_STREAM_CAPTURE_MODE_RELAXED; \
    CUresult result = cu.cuThreadExchangeStreamCaptureMode(&mode); \
    if (!result) { \
      result = (call); \
      cu.cuThreadExchangeStreamCaptureMode(&mode); \
    } \
    result; \
  })

static CUresult pp_init(int *count) { return cu.cuInit(0) ?: cu.cuDeviceGetCount(count); }

typedef struct {
  char name[128], bus[32];
  CUuuid uuid;
  int pins_read_only;
} pp_device;

static CUresult pp_describe(int ordinal, pp_device *out) {
  CUdevice d;
  return cu.cuDeviceGet(&d, ordinal)
      ?: cu.cuDeviceGetName(out->name, sizeof out->name, d)
      ?: cu.cuDeviceGetUuid_v2(&out->uuid, d)
      ?: cu.cuDeviceGetAttribute(&out->pins_read_only, PP_CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, d)
      ?: cu.cuDeviceGetPCIBusId(out->bus, sizeof out->bus, d);
}

static CUresult pp_retain(int ordinal, uintptr_t *context) {
  CUdevice d;
  return cu.cuDeviceGet(&d, ordinal) ?: RELAXED(cu.cuDevicePrimaryCtxRetain((CUcontext *)context, d));
}

typedef struct {
  CUresult status;
  unsigned type, managed, ipc;
  int ordinal;
  uint64_t id, base, size, pool, context, handle_types, mapping_base, mapping_size;
} pp_pointer;

static pp_pointer pp_query_pointer(CUdeviceptr p) {
  pp_pointer r = {0};
  CUpointer_attribute which[] = {
      PP_CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
      PP_CU_POINTER_ATTRIBUTE_IS_MANAGED,
      PP_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
      PP_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
      PP_CU_POINTER_ATTRIBUTE_BUFFER_ID,
      PP_CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
      PP_CU_POINTER_ATTRIBUTE_RANGE_SIZE,
      PP_CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
      PP_CU_POINTER_ATTRIBUTE_CONTEXT,
      PP_CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
      PP_CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
      PP_CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
  };
  void *where[] = {&r.type, &r.managed, &r.ipc, &r.ordinal, &r.id, &r.base, &r.size, &r.pool,
                   &r.context, &r.handle_types, &r.mapping_base, &r.mapping_size};
  r.status = RELAXED(cu.cuPointerGetAttributes(sizeof which / sizeof *which, which, where, p));
  return r;
}

static CUresult buffer_ids(const uintptr_t *at, uint64_t *ids, size_t n) {
  CUpointer_attribute which = PP_CU_POINTER_ATTRIBUTE_BUFFER_ID;
  CUresult status = 0;
  for (size_t i = 0; !status && i < n; i++) {
    ids[i] = 0;
    status = cu.cuPointerGetAttributes(1, &which, &(void *){&ids[i]}, at[i]);
  }
  return status;
}

static CUresult pp_buffer_ids(const uintptr_t *at, uint64_t *ids, size_t n) { return RELAXED(buffer_ids(at, ids, n)); }

// PP_IN defines a function that evaluates call in the context c.
#define PP_IN(call) { \
    CUcontext before = NULL; \
    CUresult status = cu.cuCtxGetCurrent(&before); \
    int enter = before != (CUcontext)c; \
    if (status || (enter && (status = cu.cuCtxPushCurrent_v2((CUcontext)c)))) return status; \
    status = RELAXED(call); \
    if (enter) cu.cuCtxPopCurrent_v2(&before); \
    return status; \
  }

static CUresult dma_buf(int *fd, CUdeviceptr p, size_t n) {
  CUdevice d;
  int supported = 0;
  return cu.cuCtxGetDevice(&d)
      ?: cu.cuDeviceGetAttribute(&supported, PP_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, d)
      ?: !supported ? PP_CUDA_ERROR_NOT_SUPPORTED
                    : cu.cuMemGetHandleForAddressRange(fd, p, n, PP_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
}

// map uses up the handle, which the mapping keeps alive.
static CUresult map(CUdeviceptr p, size_t n, CUmemGenericAllocationHandle h, unsigned flags) {
  CUmemAccessDesc access = {.location.type = PP_CU_MEM_LOCATION_TYPE_DEVICE, .flags = flags};
  CUresult status = cu.cuCtxGetDevice(&access.location.id) ?: cu.cuMemMap(p, n, 0, h, 0);
  if (!status && (status = cu.cuMemSetAccess(p, n, &access, 1))) cu.cuMemUnmap(p, n);
  cu.cuMemRelease(h);
  return status;
}

static CUresult map_new(CUdeviceptr p, size_t n) {
  CUmemGenericAllocationHandle h;
  CUmemAllocationProp kind = {PP_CU_MEM_ALLOCATION_TYPE_PINNED, PP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, {PP_CU_MEM_LOCATION_TYPE_DEVICE}};
  return cu.cuCtxGetDevice(&kind.location.id) ?: cu.cuMemCreate(&h, n, &kind, 0) ?: map(p, n, h, PP_CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}

static CUresult map_file(CUdeviceptr p, size_t n, uintptr_t fd, unsigned flags) {
  CUmemGenericAllocationHandle h;
  return cu.cuMemImportFromShareableHandle(&h, (void *)fd, PP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) ?: map(p, n, h, flags);
}

// cuMemGetAccess says "none" of a module's variable and of a graph's memory, but those have no handle.
static CUresult get_access(unsigned long long *flags, CUdeviceptr p) {
  CUmemLocation here = {PP_CU_MEM_LOCATION_TYPE_DEVICE};
  CUmemGenericAllocationHandle h;
  return cu.cuMemRetainAllocationHandle(&h, (void *)p) ?: cu.cuMemRelease(h) ?: cu.cuCtxGetDevice(&here.id) ?: cu.cuMemGetAccess(flags, &here, p);
}

static CUresult export_file(int *fd, CUdeviceptr p) {
  CUmemGenericAllocationHandle h;
  CUresult status = cu.cuMemRetainAllocationHandle(&h, (void *)p);
  if (status) return status;
  status = cu.cuMemExportToShareableHandle(fd, h, PP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  cu.cuMemRelease(h);
  return status;
}

static CUresult load_kernel(uintptr_t *kernel, const void *text) {
  CUmodule module;
  return cu.cuModuleLoadData(&module, text) ?: cu.cuModuleGetFunction((CUfunction *)kernel, module, "copy_pieces");
}

static CUresult copy_pieces(uintptr_t kernel, uintptr_t s, CUdeviceptr table, unsigned rows) {
  enum { THREADS = 256 };
  return cu.cuLaunchKernel((CUfunction)kernel, rows, 1, 1, THREADS, 1, 1, 0, (CUstream)s, &(void *){&table}, NULL);
}

// No mode allows a wait for the very stream that is being captured, or for an event recorded on it.
// Asking first leaves the capture whole.
static CUresult uncaptured(uintptr_t s) {
  CUstreamCaptureStatus status;
  return cu.cuStreamIsCapturing((CUstream)s, &status)
      ?: (int)status == PP_CU_STREAM_CAPTURE_STATUS_NONE ? 0 : PP_CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

// record asks twice, since a capture may begin in between.
static CUresult record(uintptr_t e, uintptr_t s) {
  return uncaptured(s) ?: cu.cuEventRecord((CUevent)e, (CUstream)s) ?: uncaptured(s);
}

static CUresult pp_mem_info(uintptr_t c, size_t *free, size_t *total) PP_IN(cu.cuMemGetInfo_v2(free, total))
static CUresult pp_alloc(uintptr_t c, CUdeviceptr *p, size_t n) PP_IN(cu.cuMemAlloc_v2(p, n))
static CUresult pp_free(uintptr_t c, CUdeviceptr p) PP_IN(cu.cuMemFree_v2(p))
static CUresult pp_pin(uintptr_t c, uintptr_t p, size_t n, unsigned flags) PP_IN(cu.cuMemHostRegister_v2((void *)p, n, flags))
static CUresult pp_unpin(uintptr_t c, uintptr_t p) PP_IN(cu.cuMemHostUnregister((void *)p))
static CUresult locate(uintptr_t c, CUdeviceptr *p, uintptr_t host) PP_IN(cu.cuMemHostGetDevicePointer_v2(p, (void *)host, 0))
static CUresult pp_reserve(uintptr_t c, CUdeviceptr *p, size_t n) PP_IN(cu.cuMemAddressReserve(p, n, 0, 0, 0))
static CUresult pp_unreserve(uintptr_t c, CUdeviceptr p, size_t n) PP_IN(cu.cuMemAddressFree(p, n))
static CUresult pp_map_new(uintptr_t c, CUdeviceptr p, size_t n) PP_IN(map_new(p, n))
static CUresult pp_map_file(uintptr_t c, CUdeviceptr p, size_t n, uintptr_t fd, unsigned flags) PP_IN(map_file(p, n, fd, flags))
static CUresult pp_access(uintptr_t c, unsigned long long *flags, CUdeviceptr p) PP_IN(get_access(flags, p))
static CUresult pp_unmap(uintptr_t c, CUdeviceptr p, size_t n) PP_IN(cu.cuMemUnmap(p, n))
static CUresult pp_export_file(uintptr_t c, int *fd, CUdeviceptr p) PP_IN(export_file(fd, p))
static CUresult pp_export(uintptr_t c, CUipcMemHandle *h, CUdeviceptr p) PP_IN(cu.cuIpcGetMemHandle(h, p))
static CUresult pp_open(uintptr_t c, CUdeviceptr *p, CUipcMemHandle *h) PP_IN(cu.cuIpcOpenMemHandle_v2(p, *h, PP_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
static CUresult pp_close(uintptr_t c, CUdeviceptr p) PP_IN(cu.cuIpcCloseMemHandle(p))
static CUresult pp_sync_copies(uintptr_t c, CUdeviceptr p) PP_IN(cu.cuPointerSetAttribute(&(unsigned){1}, PP_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, p))
static CUresult pp_dma_buf(uintptr_t c, int *fd, CUdeviceptr p, size_t n) PP_IN(dma_buf(fd, p, n))
static CUresult pp_new_stream(uintptr_t c, uintptr_t *s) PP_IN(cu.cuStreamCreate((CUstream *)s, PP_CU_STREAM_NON_BLOCKING))
static CUresult pp_synchronize(uintptr_t c, uintptr_t s) PP_IN(uncaptured(s) ?: cu.cuStreamSynchronize((CUstream)s))
static CUresult pp_idle(uintptr_t c, uintptr_t s) PP_IN(uncaptured(s) ?: cu.cuStreamQuery((CUstream)s))
static CUresult pp_follow(uintptr_t c, uintptr_t s, uintptr_t e) PP_IN(cu.cuStreamWaitEvent((CUstream)s, (CUevent)e, 0))
static CUresult pp_new_event(uintptr_t c, uintptr_t *e, unsigned flags) PP_IN(cu.cuEventCreate((CUevent *)e, PP_CU_EVENT_DISABLE_TIMING | flags))
static CUresult pp_record(uintptr_t c, uintptr_t e, uintptr_t s) PP_IN(record(e, s))
static CUresult pp_query(uintptr_t c, uintptr_t e) PP_IN(cu.cuEventQuery((CUevent)e))
static CUresult pp_await(uintptr_t c, uintptr_t e) PP_IN(cu.cuEventSynchronize((CUevent)e))
static CUresult pp_load_kernel(uintptr_t c, uintptr_t *kernel, const void *text) PP_IN(load_kernel(kernel, text))
static CUresult pp_copy_pieces(uintptr_t c, uintptr_t kernel, uintptr_t s, CUdeviceptr table, unsigned rows) PP_IN(copy_pieces(kernel, s, table, rows))
static CUresult pp_copy(uintptr_t c, uintptr_t s, CUdeviceptr to, CUdeviceptr from, size_t n) PP_IN(cu.cuMemcpyDtoDAsync_v2(to, from, n, (CUstream)s))
static CUresult pp_upload(uintptr_t c, uintptr_t s, CUdeviceptr to, void *from, size_t n) PP_IN(cu.cuMemcpyHtoDAsync_v2(to, from, n, (CUstream)s))
static CUresult pp_download(uintptr_t c, uintptr_t s, void *to, CUdeviceptr from, size_t n) PP_IN(cu.cuMemcpyDtoHAsync_v2(to, from, n, (CUstream)s))

// pp_locate is called for each message, and a result through a pointer would allocate in Go.
typedef struct {
  CUresult status;
  CUdeviceptr p;
} pp_place;

static pp_place pp_locate(uintptr_t c, uintptr_t host) {
  pp_place r = {0};
  r.status = locate(c, &r.p, host);
  return r;
}
