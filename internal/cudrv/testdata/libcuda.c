// A libcuda that prints its calls, with the context that was current, and gives recognisable results.
// It acts as if another thread were capturing a graph on stream CAPTURED, in the default mode.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

static __thread CUcontext stack[4];
static __thread int depth;
static int broken = -1; // like the real one, it gives the same answer for as long as it is loaded

static __thread CUstreamCaptureMode mode;

enum { CAPTURED = 0x51, RELAXED = 2 };
static CUresult ruin(void) { return dprintf(1, "the capture is ruined\n"), 900; }

#define LOG(format, ...) \
  (dprintf(1, "%lx %s " format "\n", (long)stack[depth], __func__, __VA_ARGS__), mode == RELAXED ? 0 : ruin())
#define X(handle) ((long)(handle))

#define DECLARE(name, ...) CUresult name(__VA_ARGS__);
PP_FUNCTIONS(DECLARE)

CUresult cuInit(unsigned flags) { return broken < 0 ? (broken = getenv("NOT_READY") ? 802 : 0) : broken; }
CUresult cuDeviceGetCount(int *n) { return *n = 2, 0; }
CUresult cuDeviceGet(CUdevice *d, int ordinal) { return *d = 10 + ordinal, 0; }
CUresult cuDeviceGetName(char *s, int n, CUdevice d) { return snprintf(s, n, "gpu%d", d), 0; }
CUresult cuDeviceGetUuid_v2(CUuuid *u, CUdevice d) { return u->bytes[15] = d, 0; }
CUresult cuDeviceGetPCIBusId(char *s, int n, CUdevice d) { return snprintf(s, n, "bus%d", d), 0; }
CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice d) { return *v = d == 11, 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) { return *c = (CUcontext)X(0xc0 + d - 10), 0; }
CUresult cuCtxGetCurrent(CUcontext *c) { return *c = stack[depth], mode == RELAXED; } // fails if a call has left its mode behind
CUresult cuCtxGetDevice(CUdevice *d) { return *d = X(stack[depth]) - 0xc0 + 10, 0; }
CUresult cuCtxPushCurrent_v2(CUcontext c) { return stack[++depth] = c, 0; }
CUresult cuCtxPopCurrent_v2(CUcontext *c) { return *c = stack[depth--], 0; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *m) {
  CUstreamCaptureMode before = mode;
  return mode = *m, *m = before, 0;
}

// Bit i of an address says whether attribute i is set. Bit 0 makes its range larger than its mapping.
CUresult cuPointerGetAttributes(unsigned n, CUpointer_attribute *which, void **where, CUdeviceptr p) {
  for (unsigned i = 0; i < n; i++)
    if (p >> which[i] & 1) *(char *)where[i] = which[i] == 12 /* RANGE_SIZE */ && p & 1 ? 99 : which[i];
  return LOG("%llx", p);
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = 1, *total = 2, LOG("%s", "-"); }
CUresult cuMemAlloc_v2(CUdeviceptr *p, size_t n) { return *p = 0xa0, LOG("%zx", n); }
CUresult cuMemFree_v2(CUdeviceptr p) { return LOG("%llx", p) + 1; }
CUresult cuMemHostRegister_v2(void *p, size_t n, unsigned flags) { return LOG("%lx %zx %x", X(p), n, flags); }
CUresult cuMemHostUnregister(void *p) { return LOG("%lx", X(p)); }
CUresult cuIpcGetMemHandle(CUipcMemHandle *h, CUdeviceptr p) { return h->reserved[63] = 7, LOG("%llx", p); }
CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *p, CUipcMemHandle h, unsigned flags) { return *p = 0xb0, LOG("%x %x", h.reserved[63], flags); }
CUresult cuIpcCloseMemHandle(CUdeviceptr p) { return LOG("%llx", p); }
CUresult cuPointerSetAttribute(const void *v, CUpointer_attribute a, CUdeviceptr p) { return LOG("%x %x %llx", *(unsigned *)v, a, p); }
CUresult cuMemGetHandleForAddressRange(void *fd, CUdeviceptr p, size_t n, CUmemRangeHandleType t, unsigned long long flags) {
  return *(int *)fd = 9, LOG("%llx %zx %x", p, n, t);
}
CUresult cuStreamCreate(CUstream *s, unsigned flags) { return *s = (CUstream)0x50, LOG("%x", flags); }
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status) { return *status = X(s) == CAPTURED, 0; }
CUresult cuStreamSynchronize(CUstream s) { return X(s) == CAPTURED ? ruin() : LOG("%lx", X(s)); }
CUresult cuEventCreate(CUevent *e, unsigned flags) { return *e = (CUevent)0xe0, LOG("%x", flags); }
CUresult cuEventRecord(CUevent e, CUstream s) { return X(s) == CAPTURED ? ruin() : LOG("%lx %lx", X(e), X(s)); }
CUresult cuEventQuery(CUevent e) { return LOG("%lx", X(e)) + 600; }
CUresult cuEventSynchronize(CUevent e) { return LOG("%lx", X(e)); }
CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s) { return LOG("%llx %llx %zx %lx", to, from, n, X(s)); }
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t n, CUstream s) { return LOG("%llx %.*s %lx", to, (int)n, (char *)from, X(s)); }
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t n, CUstream s) { return memset(to, 'd', n), LOG("%llx %lx", from, X(s)); }
CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *p, void *host, unsigned flags) { return *p = 0xd0, LOG("%lx", X(host)); }
CUresult cuStreamQuery(CUstream s) { return X(s) == CAPTURED ? ruin() : LOG("%lx", X(s)); }
CUresult cuStreamWaitEvent(CUstream s, CUevent e, unsigned flags) { return LOG("%lx %lx", X(s), X(e)); }

typedef CUmemGenericAllocationHandle Handle;
typedef unsigned long long Flags;
CUresult cuMemAddressReserve(CUdeviceptr *p, size_t n, size_t alignment, CUdeviceptr at, Flags flags) { return *p = 0xa0, LOG("%zx", n); }
CUresult cuMemAddressFree(CUdeviceptr p, size_t n) { return LOG("%llx %zx", p, n); }
CUresult cuMemCreate(Handle *h, size_t n, const CUmemAllocationProp *k, Flags flags) {
  return *h = 0x70, LOG("%zx %x %x %x %d", n, k->type, k->requestedHandleTypes, k->location.type, k->location.id);
}
CUresult cuMemRetainAllocationHandle(Handle *h, void *p) { return *h = 0x71, LOG("%lx", X(p)); }
CUresult cuMemRelease(Handle h) { return LOG("%llx", h); }
CUresult cuMemExportToShareableHandle(void *fd, Handle h, CUmemAllocationHandleType t, Flags flags) { return *(int *)fd = 8, LOG("%llx %x", h, t); }
CUresult cuMemImportFromShareableHandle(Handle *h, void *fd, CUmemAllocationHandleType t) { return *h = 0x72, LOG("%lx %x", X(fd), t); }
CUresult cuMemMap(CUdeviceptr p, size_t n, size_t offset, Handle h, Flags flags) { return LOG("%llx %zx %llx", p, n, h); }
CUresult cuMemUnmap(CUdeviceptr p, size_t n) { return LOG("%llx %zx", p, n); }
CUresult cuMemGetAccess(Flags *f, const CUmemLocation *l, CUdeviceptr p) { return *f = 3, LOG("%x %d %llx", l->type, l->id, p); }
// Only new memory can be written.
CUresult cuMemSetAccess(CUdeviceptr p, size_t n, const CUmemAccessDesc *a, size_t count) {
  return LOG("%llx %zx %x %d %x", p, n, a->location.type, a->location.id, a->flags) + (p == 0xb0 && a->flags == 3);
}

CUresult cuModuleLoadData(CUmodule *m, const void *text) { return *m = (CUmodule)0x60, LOG("%.5s", strstr(text, ".entry")); }
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *name) { return *f = (CUfunction)0x61, LOG("%lx %s", X(m), name); }
CUresult cuLaunchKernel(CUfunction f, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty, unsigned tz,
                        unsigned shared, CUstream s, void **arguments, void **extra) {
  return LOG("%lx %u %u %lx %llx", X(f), blocks, threads, X(s), *(CUdeviceptr *)arguments[0]);
}
