// The few declarations of the CUDA driver API that pinpool needs.
// TestDeclarationsMatchToolkit compares them with cuda.h where that is installed.
#include <stddef.h>

#ifndef CUDA_VERSION
typedef unsigned CUresult, CUpointer_attribute, CUdevice_attribute, CUmemRangeHandleType, CUstreamCaptureMode, CUstreamCaptureStatus;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct { char bytes[16]; } CUuuid;
typedef struct { char reserved[64]; } CUipcMemHandle;
typedef unsigned CUmemAllocationHandleType;
typedef unsigned long long CUmemGenericAllocationHandle;
typedef struct { unsigned type; int id; } CUmemLocation;
typedef struct { CUmemLocation location; unsigned flags; } CUmemAccessDesc;
typedef struct { unsigned type, requestedHandleTypes; CUmemLocation location; void *unused[2]; } CUmemAllocationProp;
#endif

enum {
  PP_CUDA_ERROR_NOT_SUPPORTED = 801,
  PP_CUDA_ERROR_NOT_READY = 600,
  PP_CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
  PP_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
  PP_CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED = 113,
  PP_CU_EVENT_BLOCKING_SYNC = 1,
  PP_CU_EVENT_DISABLE_TIMING = 2,
  PP_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
  PP_CU_MEM_ACCESS_FLAGS_PROT_READ = 1,
  PP_CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
  PP_CU_MEM_ALLOCATION_TYPE_PINNED = 1,
  PP_CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
  PP_CU_MEM_LOCATION_TYPE_DEVICE = 1,
  PP_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
  PP_CU_MEMHOSTREGISTER_DEVICEMAP = 2,
  PP_CU_MEMHOSTREGISTER_PORTABLE = 1,
  PP_CU_MEMHOSTREGISTER_READ_ONLY = 8,
  PP_CU_MEMORYTYPE_DEVICE = 2,
  PP_CU_POINTER_ATTRIBUTE_CONTEXT = 1,
  PP_CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
  PP_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
  PP_CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
  PP_CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
  PP_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  PP_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
  PP_CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
  PP_CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
  PP_CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
  PP_CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
  PP_CU_POINTER_ATTRIBUTE_MAPPING_SIZE = 18,
  PP_CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR = 19,
  PP_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
  PP_CU_STREAM_CAPTURE_STATUS_NONE = 0,
  PP_CU_STREAM_NON_BLOCKING = 1,
};

// Every driver since CUDA 11.7 has all of these.
#define PP_FUNCTIONS(F) \
  F(cuInit, unsigned) \
  F(cuDeviceGetCount, int *) \
  F(cuDeviceGet, CUdevice *, int) \
  F(cuDeviceGetName, char *, int, CUdevice) \
  F(cuDeviceGetUuid_v2, CUuuid *, CUdevice) \
  F(cuDeviceGetPCIBusId, char *, int, CUdevice) \
  F(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice) \
  F(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice) \
  F(cuCtxGetCurrent, CUcontext *) \
  F(cuCtxGetDevice, CUdevice *) \
  F(cuCtxPushCurrent_v2, CUcontext) \
  F(cuCtxPopCurrent_v2, CUcontext *) \
  F(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *) \
  F(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr) \
  F(cuMemGetInfo_v2, size_t *, size_t *) \
  F(cuMemAlloc_v2, CUdeviceptr *, size_t) \
  F(cuMemFree_v2, CUdeviceptr) \
  F(cuMemHostRegister_v2, void *, size_t, unsigned) \
  F(cuMemHostUnregister, void *) \
  F(cuMemHostGetDevicePointer_v2, CUdeviceptr *, void *, unsigned) \
  F(cuMemAddressReserve, CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long) \
  F(cuMemAddressFree, CUdeviceptr, size_t) \
  F(cuMemCreate, CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, unsigned long long) \
  F(cuMemRetainAllocationHandle, CUmemGenericAllocationHandle *, void *) \
  F(cuMemRelease, CUmemGenericAllocationHandle) \
  F(cuMemExportToShareableHandle, void *, CUmemGenericAllocationHandle, CUmemAllocationHandleType, unsigned long long) \
  F(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType) \
  F(cuMemMap, CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) \
  F(cuMemSetAccess, CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) \
  F(cuMemGetAccess, unsigned long long *, const CUmemLocation *, CUdeviceptr) \
  F(cuMemUnmap, CUdeviceptr, size_t) \
  F(cuIpcGetMemHandle, CUipcMemHandle *, CUdeviceptr) \
  F(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcMemHandle, unsigned) \
  F(cuIpcCloseMemHandle, CUdeviceptr) \
  F(cuPointerSetAttribute, const void *, CUpointer_attribute, CUdeviceptr) \
  F(cuMemGetHandleForAddressRange, void *, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long) \
  F(cuStreamCreate, CUstream *, unsigned) \
  F(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *) \
  F(cuStreamSynchronize, CUstream) \
  F(cuStreamQuery, CUstream) \
  F(cuStreamWaitEvent, CUstream, CUevent, unsigned) \
  F(cuEventCreate, CUevent *, unsigned) \
  F(cuEventRecord, CUevent, CUstream) \
  F(cuEventQuery, CUevent) \
  F(cuEventSynchronize, CUevent) \
  F(cuModuleLoadData, CUmodule *, const void *) \
  F(cuModuleGetFunction, CUfunction *, CUmodule, const char *) \
  F(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void **, void **) \
  F(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream) \
  F(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream) \
  F(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)
