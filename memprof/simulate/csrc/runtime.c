/* The CUDA runtime: devices, memory, streams, events and graphs. No kernel ever runs. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "cards.h"

#define VERSION 13000
/* Larger copies to a device are dropped, so that a model's weights take no host memory. */
#define LARGEST_WRITE (64 << 10)

enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_SUPPORTED = 801 };

/* ---- Errors and versions ---- */

static _Thread_local int last_error;

static int fail(int error) { return last_error = error; }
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

/* ---- Streams, events and graph capture ---- */

#define MOST_CAPTURES 64

static pthread_mutex_t capture_lock = PTHREAD_MUTEX_INITIALIZER;
/* Streams and events that belong to a capture. A stream joins one by waiting for its event. */
typedef struct {
    void *handle, *graph;
} Member;
static Member members[MOST_CAPTURES];
static atomic_int captures;

static void *graph_of(void *handle) {
    void *graph = NULL;
    if (!captures) return NULL;
    pthread_mutex_lock(&capture_lock);
    for (int at = 0; at < MOST_CAPTURES && !graph; at++)
        if (members[at].handle == handle) graph = members[at].graph;
    pthread_mutex_unlock(&capture_lock);
    return graph;
}

static int join(void *handle, void *graph) {
    if (!graph || graph_of(handle)) return SUCCESS;
    pthread_mutex_lock(&capture_lock);
    int at = 0;
    while (at < MOST_CAPTURES && members[at].graph) at++;
    if (at < MOST_CAPTURES) members[at] = (Member){handle, graph};
    pthread_mutex_unlock(&capture_lock);
    return at < MOST_CAPTURES ? SUCCESS : fail(NOT_SUPPORTED);
}

static void leave(void *handle, void *graph) {
    pthread_mutex_lock(&capture_lock);
    for (int at = 0; at < MOST_CAPTURES; at++)
        if (members[at].handle == handle || members[at].graph == graph) members[at].graph = NULL;
    pthread_mutex_unlock(&capture_lock);
}

int cudaStreamBeginCapture(void *stream) {
    captures++;
    return join(stream, new_handle());
}

int cudaStreamEndCapture(void *stream, void **graph) {
    *graph = graph_of(stream);
    leave(stream, *graph);
    captures--;
    return SUCCESS;
}

int cudaEventRecord(void *event, void *stream) { return join(event, graph_of(stream)); }
int cudaEventRecordWithFlags(void *event, void *stream) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(void *stream, void *event) { return join(stream, graph_of(event)); }

int cudaEventDestroy(void *event) {
    if (captures) leave(event, NULL);
    return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *status) {
    use_context(current_device());
    *status = graph_of(stream) != NULL;
    return SUCCESS;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, uint64_t *id, void **graph,
                             void **dependencies, void **edges, size_t *count) {
    void *captured = graph_of(stream);
    *status = captured != NULL;
    if (id) *id = (uintptr_t)captured;
    if (graph) *graph = captured;
    if (count) *count = 0;
    return SUCCESS;
}

static int create(void **handle) {
    use_context(current_device());
    *handle = new_handle();
    return SUCCESS;
}

int cudaStreamCreate(void **stream) { return create(stream); }
int cudaStreamCreateWithFlags(void **stream) { return create(stream); }
int cudaStreamCreateWithPriority(void **stream) { return create(stream); }
int cudaEventCreate(void **event) { return create(event); }
int cudaEventCreateWithFlags(void **event) { return create(event); }
int cudaGraphInstantiateWithFlags(void **runnable) { return create(runnable); }
int cudaUserObjectCreate(void **object) { return create(object); }

int cudaStreamGetPriority(void *stream, int *priority) {
    *priority = 0;
    return SUCCESS;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *most) {
    *least = 0;
    *most = -3;
    return SUCCESS;
}

/* torch warns of an empty graph. */
int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) {
    *count = 1;
    return SUCCESS;
}

int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 1;
    return SUCCESS;
}

static int synchronize(void) {
    use_context(current_device());
    report("synchronized");
    return SUCCESS;
}

int cudaDeviceSynchronize(void) { return synchronize(); }
int cudaStreamSynchronize(void) { return synchronize(); }
int cudaEventSynchronize(void) { return synchronize(); }

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) {
    function(data);
    return SUCCESS;
}

/* ---- Memory ---- */

int cudaMalloc(void **memory, size_t size) {
    int device = current_device();
    *memory = NULL;
    if (!take_bytes(device, size)) return fail(OUT_OF_MEMORY);
    if (!size || (*memory = map_range(size, device))) return SUCCESS;
    return_bytes(device, size);
    return fail(OUT_OF_MEMORY);
}

static Range release(void *memory) {
    Range range = unmap_range(memory);
    if (range.device != HOST) return_bytes(range.device, range.size);
    return range;
}

int cudaFree(void *memory) {
    release(memory);
    return SUCCESS;
}

int cudaFreeHost(void *memory) {
    release(memory);
    return SUCCESS;
}

int cudaHostAlloc(void **memory, size_t size) {
    use_context(current_device());
    *memory = size ? map_range(size, HOST) : NULL;
    return *memory || !size ? SUCCESS : fail(OUT_OF_MEMORY);
}

int cudaHostRegister(void *memory, size_t size) {
    add_range((Range){memory, size, HOST});
    return SUCCESS;
}

int cudaHostUnregister(void *memory) {
    remove_range(memory);
    return SUCCESS;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
    use_context(current_device());
    *free = free_on(current_device());
    *total = card_bytes();
    return SUCCESS;
}

typedef struct {
    enum { UNKNOWN_MEMORY, PINNED_MEMORY, DEVICE_MEMORY } kind;
    int device;
    void *on_device, *on_host;
} PointerAttributes;

int cudaPointerGetAttributes(PointerAttributes *attributes, void *address) {
    Range range = range_around(address);
    if (!range.size)
        *attributes = (PointerAttributes){UNKNOWN_MEMORY};
    else if (range.device == HOST)
        *attributes = (PointerAttributes){PINNED_MEMORY, 0, address, address};
    else
        *attributes = (PointerAttributes){DEVICE_MEMORY, range.device, address};
    return SUCCESS;
}

static int is_dropped(void *target, size_t size) {
    return size > LARGEST_WRITE && range_around(target).device != HOST;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size) {
    if (!is_dropped(target, size)) memmove(target, source, size);
    return SUCCESS;
}

int cudaMemcpy(void *target, const void *source, size_t size) {
    cudaMemcpyAsync(target, source, size);
    return synchronize();
}

int cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t size) {
    return cudaMemcpyAsync(target, source, size);
}

int cudaMemsetAsync(void *target, int value, size_t size) {
    if (!is_dropped(target, size)) memset(target, value, size);
    return SUCCESS;
}

int cudaMemset(void *target, int value, size_t size) {
    return cudaMemsetAsync(target, value, size);
}

/* ---- cudaMallocAsync's pools, which here keep nothing in reserve ---- */

enum { RESERVED_NOW = 5, RESERVED_PEAK, USED_NOW, USED_PEAK };

typedef struct {
    atomic_size_t now, peak;
} Pool;
static Pool pools[MOST_GPUS];

int cudaDeviceGetDefaultMemPool(Pool **pool, int device) {
    *pool = &pools[device];
    return SUCCESS;
}

int cudaMallocAsync(void **memory, size_t size) {
    Pool *pool = &pools[current_device()];
    int error = cudaMalloc(memory, size);
    if (!error && (pool->now += size) > pool->peak) pool->peak = pool->now;
    return error;
}

int cudaFreeAsync(void *memory) {
    Range range = release(memory);
    if (range.device != HOST) pools[range.device].now -= range.size;
    return SUCCESS;
}

int cudaMemPoolGetAttribute(Pool *pool, int attribute, uint64_t *value) {
    if (captures) report("called the driver during graph capture");
    if (attribute == RESERVED_NOW || attribute == USED_NOW) *value = pool->now;
    if (attribute == RESERVED_PEAK || attribute == USED_PEAK) *value = pool->peak;
    return SUCCESS;
}

int cudaMemPoolSetAttribute(Pool *pool, int attribute) {
    if (captures) report("called the driver during graph capture");
    if (attribute == RESERVED_PEAK || attribute == USED_PEAK) pool->peak = pool->now;
    return SUCCESS;
}

int cudaDeviceGetGraphMemAttribute(int device, int attribute, uint64_t *value) {
    *value = 0;
    return SUCCESS;
}

/* ---- Kernels ---- */

/* The start of cudaFuncAttributes. */
typedef struct {
    size_t shared, constant, local;
    int threads_per_block, registers, ptx_version, binary_version, cache_mode, dynamic_shared;
} KernelAttributes;

int cudaFuncGetAttributes(KernelAttributes *attributes) {
    *attributes = (KernelAttributes){
        .threads_per_block = card_attribute(1),
        .registers = 32,
        .ptx_version = card_capability(),
        .binary_version = card_capability(),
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
DOES_NOTHING(cudaMemcpy2DAsync)
DOES_NOTHING(cudaMemcpyToSymbol)
DOES_NOTHING(cudaProfilerStart)
DOES_NOTHING(cudaProfilerStop)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaUserObjectRelease)
