/* Follows each GPU's allocated and reserved bytes, and keeps peaks of its own.
 *
 * After each allocation and free, torch's caching allocator passes its totals to
 * reportMemoryUsageToProfiler, whether or not a profiler runs. install() points that call here.
 * Reading these counters costs far less than torch's statistics, and leaves the user's peaks alone.
 *
 * The peaks leave out the trials of `cudnn.benchmark`. A trial's workspace is freed with no other
 * event in between, and torch then empties the cache, so the next report has less reserved.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000 /* so that one build serves Python 3.10 and later */
#include <Python.h>

#include <pthread.h>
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
    int is_tuning;      /* whether `cudnn.benchmark` is on */
    void *newest;       /* the block of the last event, if that allocated it */
    long long peak_before, peak_reserved_before; /* without that block */
    int may_be_trial;                            /* the last event freed it again */
    long long largest_trial;                     /* how far a trial rose above a peak */
} Counters;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Counters devices[MAX_DEVICES];

static void set_levels(Counters *counters, long long allocated, long long reserved) {
    counters->allocated = allocated;
    counters->reserved = reserved;
    counters->is_known = 1;
    if (allocated > counters->peak) counters->peak = allocated;
    if (reserved > counters->peak_reserved) counters->peak_reserved = reserved;
}

/* Takes the block that was just freed out of the peaks, if the cache has been emptied since. */
static void settle_trial(Counters *counters, long long reserved) {
    if (counters->may_be_trial && reserved < counters->reserved) {
        long long rise = counters->peak - counters->peak_before;
        if (rise > counters->largest_trial) counters->largest_trial = rise;
        counters->peak = counters->peak_before;
        counters->peak_reserved = counters->peak_reserved_before;
    }
    counters->may_be_trial = 0;
}

static void watch_for_trial(Counters *counters, void *block, int64_t change, long long reserved) {
    settle_trial(counters, reserved);
    counters->may_be_trial = change < 0 && block == counters->newest;
    counters->newest = change < 0 ? NULL : block;
    if (change >= 0) {
        counters->peak_before = counters->peak;
        counters->peak_reserved_before = counters->peak_reserved;
    }
}

/* ---- The import-table slot ---- */

static const char *const LIBRARIES[] = {"libc10_cuda.so", "libc10_hip.so"};
static const char SYMBOL[] = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
static void (*real_report)(void *, int64_t, size_t, size_t, Device);

/* The allocator holds the device's lock, so one device's calls come in order. */
static void counted_report(void *block, int64_t change, size_t allocated, size_t reserved,
                           Device device) {
    if (device.index >= 0) {
        Counters *counters = &devices[device.index];
        pthread_mutex_lock(&lock);
        if (!counters->is_known) counters->peak = (long long)allocated - change;
        if (counters->is_tuning) watch_for_trial(counters, block, change, (long long)reserved);
        set_levels(counters, (long long)allocated, (long long)reserved);
        counters->blocks += change < 0 ? -1 : 1;
        counters->allocations += change >= 0;
        counters->events++;
        pthread_mutex_unlock(&lock);
    }
    real_report(block, change, allocated, reserved, device);
}

static int redirect_all(void *target) {
    int written = 0;
    for (size_t at = 0; at < sizeof LIBRARIES / sizeof *LIBRARIES; at++)
        written += redirect(LIBRARIES[at], SYMBOL, target);
    return written;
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
    return PyBool_FromLong(real_report && redirect_all(counted_report));
}

static PyObject *uninstall(PyObject *module, PyObject *unused) {
    redirect_all(real_report);
    return Py_NewRef(Py_None);
}

static Counters take(Counters *counters, int resets_peak) {
    pthread_mutex_lock(&lock);
    Counters now = *counters;
    if (resets_peak) {
        counters->peak = now.allocated;
        counters->peak_reserved = now.reserved;
        counters->at_reset = now.allocations;
        counters->newest = NULL;
        counters->may_be_trial = 0;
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
    int is_tuning;
    if (!PyArg_ParseTuple(arguments, "OLLLLLLp", &index, &events_before, &allocated, &reserved,
                          &rounding, &blocks, &allocations, &is_tuning))
        return NULL;
    Counters *counters = counters_of(index);
    if (!counters) return NULL;
    int agrees = 1;
    pthread_mutex_lock(&lock);
    counters->rounding = rounding;
    counters->is_tuning = is_tuning;
    if (counters->events == events_before) { /* or else another thread has made these stale */
        agrees = !counters->is_known || counters->allocated == allocated;
        settle_trial(counters, reserved);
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
    {"uninstall", uninstall, METH_NOARGS, "Put the slot back."},
    {"read", read_counters, METH_VARARGS, "read(device, reset_peak) -> the fields of a Reading"},
    {"read_raw", read_raw, METH_O, "read_raw(device) -> a Raw. It restarts the peaks."},
    {"events", events, METH_O, "events(device) -> how many allocations and frees there were"},
    {"largest_trial", largest_trial, METH_O, "largest_trial(device) -> its rise above a peak"},
    {"calibrate", calibrate, METH_VARARGS,
     "calibrate(device, events, allocated, reserved, rounding, blocks, allocations, is_tuning) -> "
     "False if a block was missed. It takes torch's figures, and `events` from before them."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda_counter", NULL, -1, methods};

PyMODINIT_FUNC PyInit__cuda_counter(void) {
    pthread_atfork(NULL, NULL, in_child);
    return PyModule_Create(&definition);
}
