/* The CUDA runtime: errors, devices and kernels. No kernel ever runs. */
#include <dlfcn.h>
#include <stdio.h>

#include "runtime.h"

#define VERSION 13000

/* ---- Errors and versions ---- */

static _Thread_local int last_error;

int fail(int error) { return last_error = error; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = SUCCESS;
    return error;
}

int cudaDriverGetVersion(int *version) {
    *version = VERSION;
    return SUCCESS;
}

int cudaRuntimeGetVersion(int *version) {
    *version = VERSION;
    return SUCCESS;
}

static int unsupported(void) { return NOT_SUPPORTED; }

/* torch asks for many driver functions at once, and insists on getting each. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     uint64_t flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (!*function) *function = unsupported;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

/* ---- Devices ---- */

/* cudaDeviceProp in CUDA 13. */
typedef struct {
    char name[256];
    unsigned char uuid[16];
    char unused_1[16];
    size_t memory, shared_per_block;
    int registers_per_block, warp_size;
    size_t unused_2;
    int threads_per_block, block_limits[3], grid_limits[3];
    size_t unused_3;
    int major, minor;
    char unused_4[16];
    int multiprocessors;
    char unused_5[180];
    int pci_bus;
    char unused_6[16];
    int unified_addressing, unused_7, l2_cache, unused_8, threads_per_multiprocessor;
    char unused_9[16];
    size_t shared_per_multiprocessor;
    int registers_per_multiprocessor;
    char unused_10[36];
    size_t most_shared_per_block;
    char unused_11[8];
    int blocks_per_multiprocessor;
    char unused_12[316];
} Properties;
_Static_assert(sizeof(Properties) == 1008, "the size of cudaDeviceProp");

static int is_device(int device) { return device >= 0 && device < card_count(); }

int cudaGetDeviceCount(int *count) { return (*count = card_count()) ? SUCCESS : fail(NO_DEVICE); }

int cudaGetDevice(int *device) {
    *device = current_device();
    return SUCCESS;
}

int cudaSetDevice(int device) {
    if (!is_device(device)) return fail(INVALID_DEVICE);
    set_current_device(device);
    use_context(device);
    return SUCCESS;
}

int cudaGetDeviceProperties(Properties *properties, int device) {
    if (!is_device(device)) return fail(INVALID_DEVICE);
    *properties = (Properties){
        .uuid[15] = device, /* nvml.c finds the card by this */
        .memory = card_bytes(),
        .threads_per_block = card_attribute(1),
        .block_limits = {card_attribute(2), card_attribute(3), card_attribute(4)},
        .grid_limits = {card_attribute(5), card_attribute(6), card_attribute(7)},
        .shared_per_block = card_attribute(8),
        .warp_size = card_attribute(10),
        .registers_per_block = card_attribute(12),
        .multiprocessors = card_attribute(16),
        .l2_cache = card_attribute(38),
        .threads_per_multiprocessor = card_attribute(39),
        .unified_addressing = card_attribute(41),
        .major = card_attribute(75),
        .minor = card_attribute(76),
        .shared_per_multiprocessor = card_attribute(81),
        .registers_per_multiprocessor = card_attribute(82),
        .most_shared_per_block = card_attribute(97),
        .blocks_per_multiprocessor = card_attribute(106),
        .pci_bus = device,
    };
    snprintf(properties->name, sizeof properties->name, "%s", card_name());
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    *value = card_attribute(attribute);
    return SUCCESS;
}

int cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, "0000:%02x:00.0", device);
    return SUCCESS;
}

int cudaDeviceCanAccessPeer(int *can) {
    *can = 0;
    return SUCCESS;
}

/* ---- Kernels ---- */

/* The start of cudaFuncAttributes. */
typedef struct {
    size_t shared, constant, local;
    int threads_per_block, registers, ptx_version, binary_version, cache_mode, dynamic_shared;
} KernelAttributes;

int cudaFuncGetAttributes(KernelAttributes *attributes) {
    /* CUB refuses a version that torch was not compiled for, such as 8.9 or 7.0. */
    int compiled_for = card_capability() < 80 ? 75 : card_capability() / 10 * 10;
    *attributes = (KernelAttributes){
        .threads_per_block = card_attribute(1),
        .registers = 32,
        .ptx_version = compiled_for,
        .binary_version = compiled_for,
        .dynamic_shared = card_attribute(8),
    };
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
    *blocks = 2;
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
    *blocks = 2;
    return SUCCESS;
}

void *__cudaRegisterFatBinary(void) { return new_handle(); }

/* Sharing device memory between processes would need real values. */
int cudaIpcGetMemHandle(void) { return fail(NOT_SUPPORTED); }
int cudaIpcGetEventHandle(void) { return fail(NOT_SUPPORTED); }

DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaInitModule)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaRegisterFunction)
DOES_NOTHING(__cudaRegisterManagedVar)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(cudaDeviceSetGraphMemAttribute)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
DOES_NOTHING(cudaGraphLaunch)
DOES_NOTHING(cudaGraphRetainUserObject)
DOES_NOTHING(cudaKernelSetAttributeForDevice)
DOES_NOTHING(cudaLaunchCooperativeKernel)
DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(cudaMemPoolSetAccess)
DOES_NOTHING(cudaMemPoolTrimTo)
DOES_NOTHING(cudaMemPrefetchAsync)
DOES_NOTHING(cudaMemcpy2DAsync)
DOES_NOTHING(cudaMemcpyToSymbol)
DOES_NOTHING(cudaProfilerStart)
DOES_NOTHING(cudaProfilerStop)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaUserObjectRelease)
