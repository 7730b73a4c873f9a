package cuda

import "unsafe"

// This file restates the part of cuda.h that the package uses, so that
// building needs no CUDA toolkit. TestHeader compares the two.

// A symbol is a driver function. Its address stays zero if the driver lacks it.
type symbol struct {
	name    string
	mode    captureMode
	address uintptr
}

// captureMode says how a call treats the thread's stream capture mode.
type captureMode bool

const (
	// strict leaves the mode alone, for calls that no capture forbids.
	strict captureMode = false
	// relaxed lifts the ban that a global-mode capture anywhere in the process
	// puts on the call. Breaking that ban would also ruin the capture.
	relaxed captureMode = true
)

var symbols []*symbol

func declare(name string, mode captureMode) *symbol {
	s := &symbol{name: name, mode: mode}
	symbols = append(symbols, s)
	return s
}

var (
	cuInit                            = declare("cuInit", strict)
	cuGetErrorName                    = declare("cuGetErrorName", strict)
	cuCtxGetCurrent                   = declare("cuCtxGetCurrent", strict)
	cuCtxSetCurrent                   = declare("cuCtxSetCurrent", strict)
	cuThreadExchangeStreamCaptureMode = declare("cuThreadExchangeStreamCaptureMode", strict)

	cuDeviceGetCount         = declare("cuDeviceGetCount", strict)
	cuDeviceGet              = declare("cuDeviceGet", strict)
	cuDeviceGetName          = declare("cuDeviceGetName", strict)
	cuDeviceGetPCIBusID      = declare("cuDeviceGetPCIBusId", strict)
	cuDeviceGetUUID          = declare("cuDeviceGetUuid_v2", strict) // v2 tells MIG instances apart
	cuDeviceGetAttribute     = declare("cuDeviceGetAttribute", strict)
	cuDeviceCanAccessPeer    = declare("cuDeviceCanAccessPeer", strict)
	cuDevicePrimaryCtxRetain = declare("cuDevicePrimaryCtxRetain", relaxed)
	cuCtxEnablePeerAccess    = declare("cuCtxEnablePeerAccess", relaxed)

	cuPointerGetAttributes    = declare("cuPointerGetAttributes", strict)
	cuMemAlloc                = declare("cuMemAlloc_v2", relaxed)
	cuMemFree                 = declare("cuMemFree_v2", relaxed)
	cuMemGetInfo              = declare("cuMemGetInfo_v2", relaxed)
	cuMemHostRegister         = declare("cuMemHostRegister_v2", relaxed)
	cuMemHostUnregister       = declare("cuMemHostUnregister", relaxed)
	cuMemHostGetDevicePointer = declare("cuMemHostGetDevicePointer_v2", relaxed)
	cuMemcpyHtoDAsync         = declare("cuMemcpyHtoDAsync_v2", relaxed)
	cuMemcpyDtoHAsync         = declare("cuMemcpyDtoHAsync_v2", relaxed)
	cuMemcpyAsync             = declare("cuMemcpyAsync", relaxed)
	cuMemsetD8Async           = declare("cuMemsetD8Async", relaxed)

	cuMemGetHandleForAddressRange = declare("cuMemGetHandleForAddressRange", relaxed)

	cuMemGetAllocationGranularity  = declare("cuMemGetAllocationGranularity", relaxed)
	cuMemCreate                    = declare("cuMemCreate", relaxed)
	cuMemRelease                   = declare("cuMemRelease", relaxed)
	cuMemAddressReserve            = declare("cuMemAddressReserve", relaxed)
	cuMemAddressFree               = declare("cuMemAddressFree", relaxed)
	cuMemMap                       = declare("cuMemMap", relaxed)
	cuMemUnmap                     = declare("cuMemUnmap", relaxed)
	cuMemSetAccess                 = declare("cuMemSetAccess", relaxed)
	cuMemExportToShareableHandle   = declare("cuMemExportToShareableHandle", relaxed)
	cuMemImportFromShareableHandle = declare("cuMemImportFromShareableHandle", relaxed)
	cuMemRetainAllocationHandle    = declare("cuMemRetainAllocationHandle", relaxed)
	cuMemGetAddressRange           = declare("cuMemGetAddressRange_v2", relaxed)

	cuIpcGetMemHandle   = declare("cuIpcGetMemHandle", relaxed)
	cuIpcOpenMemHandle  = declare("cuIpcOpenMemHandle_v2", relaxed)
	cuIpcCloseMemHandle = declare("cuIpcCloseMemHandle", relaxed)

	cuStreamCreate      = declare("cuStreamCreate", relaxed)
	cuStreamDestroy     = declare("cuStreamDestroy_v2", relaxed)
	cuStreamSynchronize = declare("cuStreamSynchronize", relaxed)
	cuStreamQuery       = declare("cuStreamQuery", relaxed)
	cuStreamWaitEvent   = declare("cuStreamWaitEvent", strict)
	cuStreamBatchMemOp  = declare("cuStreamBatchMemOp_v2", strict)
	cuEventCreate       = declare("cuEventCreate", relaxed)
	cuEventDestroy      = declare("cuEventDestroy_v2", relaxed)
	cuEventRecord       = declare("cuEventRecord", strict)

	cuModuleLoadData    = declare("cuModuleLoadData", relaxed)
	cuModuleGetFunction = declare("cuModuleGetFunction", relaxed)
	cuFuncLoad          = declare("cuFuncLoad", relaxed)
	cuOccupancy         = declare("cuOccupancyMaxActiveBlocksPerMultiprocessor", relaxed)
	cuLaunchKernel      = declare("cuLaunchKernelEx", strict)

	cuStreamIsCapturing  = declare("cuStreamIsCapturing", strict)
	cuStreamBeginCapture = declare("cuStreamBeginCapture_v2", strict)
	cuStreamEndCapture   = declare("cuStreamEndCapture", strict)
	cuGraphInstantiate   = declare("cuGraphInstantiateWithFlags", relaxed)
	cuGraphDestroy       = declare("cuGraphDestroy", relaxed)
	cuGraphLaunch        = declare("cuGraphLaunch", relaxed)
	cuGraphExecDestroy   = declare("cuGraphExecDestroy", relaxed)
)

// Each constant's comment is its name in cuda.h.
const (
	success               = 0   // CUDA_SUCCESS
	errInvalidValue       = 1   // CUDA_ERROR_INVALID_VALUE
	errStubLibrary        = 34  // CUDA_ERROR_STUB_LIBRARY
	errNoDevice           = 100 // CUDA_ERROR_NO_DEVICE
	errIllegalState       = 401 // CUDA_ERROR_ILLEGAL_STATE
	errNotReady           = 600 // CUDA_ERROR_NOT_READY
	errPeerAlreadyEnabled = 704 // CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
	errCaptureWrongThread = 908 // CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD

	deviceSMs         = 16  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
	deviceMajor       = 75  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
	deviceMinor       = 76  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
	deviceVMM         = 102 // CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
	devicePosixFD     = 103 // CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
	deviceVMMForRDMA  = 110 // CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
	deviceStreamOps64 = 122 // CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS
	deviceDMABuf      = 124 // CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
	deviceMPS         = 133 // CU_DEVICE_ATTRIBUTE_MPS_ENABLED

	pointerMemoryType = 2  // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
	pointerBufferID   = 7  // CU_POINTER_ATTRIBUTE_BUFFER_ID
	pointerIsManaged  = 8  // CU_POINTER_ATTRIBUTE_IS_MANAGED
	pointerOrdinal    = 9  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
	pointerRangeStart = 11 // CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
	pointerRangeSize  = 12 // CU_POINTER_ATTRIBUTE_RANGE_SIZE
	pointerLegacyIPC  = 10 // CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
	pointerMapped     = 13 // CU_POINTER_ATTRIBUTE_MAPPED
	memoryTypeHost    = 1  // CU_MEMORYTYPE_HOST

	registerPortable   = 1 // CU_MEMHOSTREGISTER_PORTABLE
	registerDeviceMap  = 2 // CU_MEMHOSTREGISTER_DEVICEMAP
	ipcLazyPeerAccess  = 1 // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
	allocationPinned   = 1 // CU_MEM_ALLOCATION_TYPE_PINNED
	handlePosixFD      = 1 // CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
	handleDMABuf       = 1 // CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
	locationDevice     = 1 // CU_MEM_LOCATION_TYPE_DEVICE
	accessReadWrite    = 3 // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
	granularityMinimum = 0 // CU_MEM_ALLOC_GRANULARITY_MINIMUM

	streamNonBlocking  = 1 // CU_STREAM_NON_BLOCKING
	eventDisableTiming = 2 // CU_EVENT_DISABLE_TIMING
	captureGlobal      = 0 // CU_STREAM_CAPTURE_MODE_GLOBAL
	captureRelaxed     = 2 // CU_STREAM_CAPTURE_MODE_RELAXED
	captureStatusNone  = 0 // CU_STREAM_CAPTURE_STATUS_NONE

	opWait32     = 1 // CU_STREAM_MEM_OP_WAIT_VALUE_32
	opWrite32    = 2 // CU_STREAM_MEM_OP_WRITE_VALUE_32
	opWait64     = 4 // CU_STREAM_MEM_OP_WAIT_VALUE_64
	waitGEQ      = 0 // CU_STREAM_WAIT_VALUE_GEQ
	waitAnd      = 2 // CU_STREAM_WAIT_VALUE_AND
	writeDefault = 0 // CU_STREAM_WRITE_VALUE_DEFAULT

	launchEnd           = 0 // CU_LAUNCH_PARAM_END_AS_INT
	launchBufferPointer = 1 // CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT
	launchBufferSize    = 2 // CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT
)

// maxBatch is the most operations that one cuStreamBatchMemOp takes.
const maxBatch = 255

// location is CUmemLocation.
type location struct{ kind, id int32 }

// allocationProp is CUmemAllocationProp.
type allocationProp struct {
	kind, handleTypes int32
	location          location
	_                 uint64
	_                 uint8
	forRDMA           bool
	_                 [6]uint8
}

// accessDesc is CUmemAccessDesc.
type accessDesc struct {
	location location
	flags    int32
}

// A StreamOp is a wait on, or a write to, a word of memory, carried out by a
// stream without occupying a multiprocessor. It is a CUstreamBatchMemOpParams.
type StreamOp struct {
	operation uint32
	address   Ptr
	value     uint64 // a 32-bit operation reads the low half
	flags     uint32
	_         [2]uint64
}

const launchEarly = 6 // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

// launchAttribute is a CUlaunchAttribute.
type launchAttribute struct {
	id    int32
	_     int32
	value int32
	_     [15]int32
}

// launchConfig is a CUlaunchConfig.
type launchConfig struct {
	grid, block [3]uint32
	sharedBytes uint32
	stream      Stream
	attributes  *launchAttribute
	count       uint32
}

// launchExtra is the key-value list that cuLaunchKernelEx takes as "extra".
type launchExtra struct {
	bufferKey uintptr
	buffer    unsafe.Pointer
	sizeKey   uintptr
	size      *int
	end       uintptr
}
