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
typedef struct { char bytes[16]; } CUuuid;
typedef struct { char reserved[64]; } CUipcMemHandle;
#endif

enum {
  PP_CUDA_ERROR_NOT_SUPPORTED = 801,
  PP_CUDA_ERROR_NOT_READY = 600,
  PP_CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
  PP_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
  PP_CU_EVENT_DISABLE_TIMING = 2,
  PP_CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
  PP_CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
  PP_CU_MEMHOSTREGISTER_PORTABLE = 1,
  PP_CU_MEMHOSTREGISTER_READ_ONLY = 8,
  PP_CU_MEMORYTYPE_DEVICE = 2,
  PP_CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
  PP_CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
  PP_CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
  PP_CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
  PP_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  PP_CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
  PP_CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
  PP_CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
  PP_CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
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
  F(cuIpcGetMemHandle, CUipcMemHandle *, CUdeviceptr) \
  F(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcMemHandle, unsigned) \
  F(cuIpcCloseMemHandle, CUdeviceptr) \
  F(cuPointerSetAttribute, const void *, CUpointer_attribute, CUdeviceptr) \
  F(cuMemGetHandleForAddressRange, void *, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long) \
  F(cuStreamCreate, CUstream *, unsigned) \
  F(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *) \
  F(cuStreamSynchronize, CUstream) \
  F(cuEventCreate, CUevent *, unsigned) \
  F(cuEventRecord, CUevent, CUstream) \
  F(cuEventQuery, CUevent) \
  F(cuEventSynchronize, CUevent) \
  F(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream) \
  F(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream) \
  F(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)
