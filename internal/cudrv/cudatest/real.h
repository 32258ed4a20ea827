// What the tests ask of the real driver beyond pinpool's own calls.
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

// Every argument here is an integer or a pointer, so one type of call serves for all.
typedef int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t);
static function symbol(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }
#define CALL5(name, a, b, c, d, e, ...) \
  symbol(#name)((uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d), (uintptr_t)(e))
#define CALL(...) CALL5(__VA_ARGS__, 0, 0, 0, 0, 0)

static int enter_primary(void) {
  void *context;
  return CALL(cuDevicePrimaryCtxRetain, &context, 0) ?: CALL(cuCtxPushCurrent_v2, context);
}

static int leave(int status) {
  void *context;
  CALL(cuCtxPopCurrent_v2, &context);
  return status;
}

#define IN_PRIMARY(work) (enter_primary() ?: leave(work))

enum { GPU_PAGE = 2 << 20 };
static size_t whole_pages(size_t size) { return (size + GPU_PAGE - 1) / GPU_PAGE * GPU_PAGE; }

static int protect(uintptr_t p, size_t size, unsigned flags) {
  unsigned access[3] = {1 /* a device */, 0, flags};
  return CALL(cuMemSetAccess, p, size, access, 1);
}

static int map_new(uintptr_t p, size_t size, int has_file) {
  unsigned properties[8] = {1 /* pinned */, has_file, 1 /* on a device */, 0};
  uint64_t page;
  return CALL(cuMemCreate, &page, size, properties, 0)
      ?: CALL(cuMemMap, p, size, 0, page, 0)
      ?: CALL(cuMemRelease, page)
      ?: protect(p, size, 3 /* reads and writes */);
}

static int map_all(uintptr_t *p, size_t size, size_t each) {
  int status = CALL(cuMemAddressReserve, p, size, 0, 0, 0);
  for (size_t offset = 0; !status && offset < size; offset += each) status = map_new(*p + offset, each, 1);
  return status;
}

static int map_page(uintptr_t p, int has_file) { return IN_PRIMARY(map_new(p, GPU_PAGE, has_file)); }
static int protect_page(uintptr_t p, unsigned flags) { return IN_PRIMARY(protect(p, GPU_PAGE, flags)); }
static int unmap_page(uintptr_t p) { return IN_PRIMARY(CALL(cuMemUnmap, p, GPU_PAGE)); }

static int alloc_plain(uintptr_t *p, size_t size) { return IN_PRIMARY(CALL(cuMemAlloc_v2, p, size)); }
static int alloc_virtual(uintptr_t *p, size_t size, size_t each) { return IN_PRIMARY(map_all(p, whole_pages(size), each)); }
static int alloc_ordered(uintptr_t *p, size_t size) { return IN_PRIMARY(CALL(cuMemAllocAsync, p, size, 0) ?: CALL(cuStreamSynchronize, 0)); }
static int alloc_managed(uintptr_t *p, size_t size) { return IN_PRIMARY(CALL(cuMemAllocManaged, p, size, 1)); }
static int free_plain(uintptr_t p) { return IN_PRIMARY(CALL(cuMemFree_v2, p)); }
static int free_virtual(uintptr_t p, size_t size) {
  return IN_PRIMARY(CALL(cuMemUnmap, p, whole_pages(size)) ?: CALL(cuMemAddressFree, p, whole_pages(size)));
}

static const char spin_text[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry spin(.param .u64 nanoseconds) {\n"
    "  .reg .u64 until, now;\n"
    "  .reg .pred early;\n"
    "  ld.param.u64 until, [nanoseconds];\n"
    "  mov.u64 now, %globaltimer;\n"
    "  add.u64 until, until, now;\n"
    "AGAIN:\n"
    "  mov.u64 now, %globaltimer;\n"
    "  setp.lt.u64 early, now, until;\n"
    "  @early bra AGAIN;\n"
    "}\n";

static void *spin;

static int load_spin(void) {
  void *module;
  return IN_PRIMARY(CALL(cuModuleLoadData, &module, spin_text) ?: CALL(cuModuleGetFunction, &spin, module, "spin"));
}

static int delay(uintptr_t stream, uint64_t nanoseconds) {
  int (*launch)(void *, int, int, int, int, int, int, int, uintptr_t, void **, void **) = (void *)symbol("cuLaunchKernel");
  return IN_PRIMARY(launch(spin, 1, 1, 1, 1, 1, 1, 0, stream, &(void *){&nanoseconds}, NULL));
}

static int fill(uintptr_t stream, uintptr_t p, size_t size, unsigned char value) {
  return IN_PRIMARY(CALL(cuMemsetD8Async, p, value, size, stream));
}

static int begin_capture(uintptr_t stream) { return IN_PRIMARY(CALL(cuStreamBeginCapture_v2, stream, 0 /* global */)); }
static int end_capture(uintptr_t stream) {
  void *graph;
  return IN_PRIMARY(CALL(cuStreamEndCapture, stream, &graph) ?: CALL(cuGraphDestroy, graph));
}

static int run_allocation(uintptr_t *p, size_t size) {
  void *stream, *graph, *ready;
  return CALL(cuStreamCreate, &stream, 1)
      ?: CALL(cuStreamBeginCapture_v2, stream, 2 /* relaxed */)
      ?: CALL(cuMemAllocAsync, p, size, stream)
      ?: CALL(cuStreamEndCapture, stream, &graph)
      ?: CALL(cuGraphInstantiateWithFlags, &ready, graph, 0)
      ?: CALL(cuGraphLaunch, ready, stream)
      ?: CALL(cuStreamSynchronize, stream)
      ?: CALL(cuGraphExecDestroy, ready)
      ?: CALL(cuGraphDestroy, graph)
      ?: CALL(cuStreamDestroy_v2, stream);
}

static int alloc_in_graph(uintptr_t *p, size_t size) { return IN_PRIMARY(run_allocation(p, size)); }

static int load_variable(uintptr_t *p) {
  const char *text = ".version 6.0\n.target sm_50\n.address_size 64\n.visible .global .b8 variable[65536];\n";
  void *module;
  return IN_PRIMARY(CALL(cuModuleLoadData, &module, text) ?: CALL(cuModuleGetGlobal_v2, p, NULL, module, "variable"));
}

static uintptr_t current_context(void) {
  uintptr_t context = 0;
  CALL(cuCtxGetCurrent, &context);
  return context;
}

static int create_context(uintptr_t *context) { return CALL(cuCtxCreate_v2, context, 0, 0); }
static int in_other_context(uintptr_t *context, uintptr_t *p, size_t size, uintptr_t *stream) {
  return create_context(context) ?: leave(CALL(cuMemAlloc_v2, p, size) ?: CALL(cuStreamCreate, stream, 1));
}
static int destroy_context(uintptr_t context) { return CALL(cuCtxDestroy_v2, context); }
