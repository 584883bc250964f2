/* Follows each GPU's allocated and reserved bytes, and keeps peaks of its own.
 *
 * After each allocation and free, torch's caching allocator passes its totals to
 * reportMemoryUsageToProfiler, whether or not a profiler runs. install() points that call here.
 * Reading these counters costs far less than torch's statistics, and leaves the user's peaks alone.
 *
 * The peaks leave out the trials of `cudnn.benchmark`. Right after torch has freed a trial's
 * workspace, and at no other time, it asks whether to empty the cache. That call comes here too.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000 /* so that one build serves Python 3.10 and later */
#include <Python.h>

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "slots.h"

#define MAX_DEVICES 128

typedef struct {
    int8_t type, index;
} Device; /* c10::Device */

typedef struct {
    long long allocated, reserved, peak, peak_reserved, blocks, allocations;
    long long at_reset; /* `allocations` when the peaks last restarted */
    long long events;   /* allocations and frees */
    long long rounding; /* requested sizes are not reported, so this is as last calibrated */
    int is_known;       /* whether `allocated` has been reported or calibrated */
    struct {
        void *block;
        int is_freed;                            /* by the very next event */
        long long peak, peak_reserved, reserved; /* before it */
    } newest;
    long long largest_trial; /* how far one rose above a peak */
} Counters;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Counters devices[MAX_DEVICES];
static _Thread_local Counters *threads_last; /* the device of this thread's last event */

static void set_levels(Counters *counters, long long allocated, long long reserved) {
    counters->allocated = allocated;
    counters->reserved = reserved;
    counters->is_known = 1;
    if (allocated > counters->peak) counters->peak = allocated;
    if (reserved > counters->peak_reserved) counters->peak_reserved = reserved;
}

static void note_newest(Counters *counters, void *block, int64_t change) {
    if (change >= 0) {
        counters->newest.block = block;
        counters->newest.peak = counters->peak;
        counters->newest.peak_reserved = counters->peak_reserved;
        counters->newest.reserved = counters->reserved;
    }
    counters->newest.is_freed = change < 0 && block == counters->newest.block;
    if (change < 0) counters->newest.block = NULL;
}

static void forget_newest(Counters *counters) {
    counters->newest.block = NULL;
    counters->newest.is_freed = 0;
}

static void leave_out_newest(Counters *counters) {
    long long rise = counters->peak - counters->newest.peak;
    if (rise > counters->largest_trial) counters->largest_trial = rise;
    counters->peak = counters->newest.peak;
    counters->peak_reserved = counters->newest.peak_reserved;
    counters->reserved = counters->newest.reserved; /* until the next report */
    forget_newest(counters);
}

/* ---- The import-table slots ---- */

static const char *const LIBRARIES[] = {"libc10_cuda.so", "libc10_hip.so"};
static const char SYMBOL[] = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
static void (*real_report)(void *, int64_t, size_t, size_t, Device);

static const char *const CONVOLVERS[] = {"libtorch_cuda.so", "libtorch_hip.so"};
static const char AFTER_TRIAL[] = "_ZN2at6native37_cudnn_get_conv_benchmark_empty_cacheEv";
static bool (*real_after_trial)(void);

/* The allocator holds the device's lock, so one device's calls come in order. */
static void counted_report(void *block, int64_t change, size_t allocated, size_t reserved,
                           Device device) {
    if (device.index >= 0) {
        Counters *counters = threads_last = &devices[device.index];
        pthread_mutex_lock(&lock);
        if (!counters->is_known) counters->peak = (long long)allocated - change;
        note_newest(counters, block, change);
        set_levels(counters, (long long)allocated, (long long)reserved);
        counters->blocks += change < 0 ? -1 : 1;
        counters->allocations += change >= 0;
        counters->events++;
        pthread_mutex_unlock(&lock);
    }
    real_report(block, change, allocated, reserved, device);
}

static bool after_trial(void) {
    pthread_mutex_lock(&lock);
    if (threads_last && threads_last->newest.is_freed) leave_out_newest(threads_last);
    pthread_mutex_unlock(&lock);
    return real_after_trial();
}

static int redirect_both(const char *const files[2], const char *symbol, void *target) {
    return redirect(files[0], symbol, target) + redirect(files[1], symbol, target);
}

/* A child must not inherit the lock in another thread's hands. */
static void in_child(void) { pthread_mutex_init(&lock, NULL); }

/* ---- Python's side ---- */

static Counters *counters_of(PyObject *index) {
    long at = PyLong_AsLong(index);
    if (at >= 0 && at < MAX_DEVICES) return &devices[at];
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_IndexError, "no such device");
    return NULL;
}

static PyObject *install(PyObject *module, PyObject *unused) {
    pthread_mutex_lock(&lock);
    memset(devices, 0, sizeof devices);
    pthread_mutex_unlock(&lock);
    real_report = imported_function("libc10.so", SYMBOL);
    return PyBool_FromLong(real_report && redirect_both(LIBRARIES, SYMBOL, counted_report));
}

static PyObject *watch_trials(PyObject *module, PyObject *unused) {
    real_after_trial = imported_function("libtorch_cpu.so", AFTER_TRIAL);
    return PyBool_FromLong(real_after_trial && redirect_both(CONVOLVERS, AFTER_TRIAL, after_trial));
}

static PyObject *uninstall(PyObject *module, PyObject *unused) {
    redirect_both(LIBRARIES, SYMBOL, real_report);
    redirect_both(CONVOLVERS, AFTER_TRIAL, real_after_trial);
    return Py_NewRef(Py_None);
}

static Counters take(Counters *counters, int resets_peak) {
    pthread_mutex_lock(&lock);
    Counters now = *counters;
    if (resets_peak) {
        counters->peak = now.allocated;
        counters->peak_reserved = now.reserved;
        counters->at_reset = now.allocations;
        forget_newest(counters);
    }
    pthread_mutex_unlock(&lock);
    return now;
}

static long long requested_of(const Counters *now) {
    return now->allocated > now->rounding ? now->allocated - now->rounding : 0;
}

static PyObject *read_counters(PyObject *module, PyObject *arguments) {
    PyObject *index;
    int resets_peak;
    if (!PyArg_ParseTuple(arguments, "Op", &index, &resets_peak)) return NULL;
    Counters *counters = counters_of(index);
    if (!counters) return NULL;
    Counters now = take(counters, resets_peak);
    return Py_BuildValue("(LLLLLLLi)", now.allocated, now.reserved, requested_of(&now), now.peak,
                         now.peak_reserved, now.blocks, now.allocations, 0);
}

static PyObject *read_raw(PyObject *module, PyObject *index) {
    Counters *counters = counters_of(index);
    if (!counters) return NULL;
    Counters now = take(counters, 1);
    return Py_BuildValue("(LLLLLLL)", now.allocated, now.reserved, requested_of(&now), now.peak,
                         now.peak_reserved, now.blocks, now.allocations - now.at_reset);
}

static PyObject *events(PyObject *module, PyObject *index) {
    Counters *counters = counters_of(index);
    if (!counters) return NULL;
    return PyLong_FromLongLong(__atomic_load_n(&counters->events, __ATOMIC_SEQ_CST));
}

static PyObject *largest_trial(PyObject *module, PyObject *index) {
    Counters *counters = counters_of(index);
    return counters ? PyLong_FromLongLong(take(counters, 0).largest_trial) : NULL;
}

static PyObject *calibrate(PyObject *module, PyObject *arguments) {
    PyObject *index;
    long long events_before, allocated, reserved, rounding, blocks, allocations;
    if (!PyArg_ParseTuple(arguments, "OLLLLLL", &index, &events_before, &allocated, &reserved,
                          &rounding, &blocks, &allocations))
        return NULL;
    Counters *counters = counters_of(index);
    if (!counters) return NULL;
    int agrees = 1;
    pthread_mutex_lock(&lock);
    counters->rounding = rounding;
    if (counters->events == events_before) { /* or else another thread has made these stale */
        agrees = !counters->is_known || counters->allocated == allocated;
        set_levels(counters, allocated, reserved);
        counters->blocks = blocks;
        /* The count takes in those from before install(), and ignores the user's resets of it. */
        if (allocations > counters->allocations) counters->allocations = allocations;
    }
    pthread_mutex_unlock(&lock);
    return PyBool_FromLong(agrees);
}

static PyMethodDef methods[] = {
    {"install", install, METH_NOARGS, "Start counting. False if the allocator has no such slot."},
    {"watch_trials", watch_trials, METH_NOARGS, "Leave cuDNN's trials out. False with no slot."},
    {"uninstall", uninstall, METH_NOARGS, "Put the slots back."},
    {"read", read_counters, METH_VARARGS, "read(device, reset_peak) -> the fields of a Reading"},
    {"read_raw", read_raw, METH_O, "read_raw(device) -> a Raw. It restarts the peaks."},
    {"events", events, METH_O, "events(device) -> how many allocations and frees there were"},
    {"largest_trial", largest_trial, METH_O, "largest_trial(device) -> its rise above a peak"},
    {"calibrate", calibrate, METH_VARARGS,
     "calibrate(device, events, allocated, reserved, rounding, blocks, allocations) -> False if "
     "the counter had missed a block. It takes torch's figures, and `events` from before them."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda_counter", NULL, -1, methods};

PyMODINIT_FUNC PyInit__cuda_counter(void) {
    pthread_atfork(NULL, NULL, in_child);
    return PyModule_Create(&definition);
}
