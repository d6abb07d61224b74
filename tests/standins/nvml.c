/* A stand-in for libnvidia-ml.so.1. Its devices are a table in the file that NVML_STANDIN_STATE names,
 * which tests change while the real binding reads it. board.py holds the same layout. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15, DEVICES = 8, PROCESSES = 4 };
typedef unsigned long long u64;
typedef struct { u64 total, used, reserved, lost, mig, pids[PROCESSES], sizes[PROCESSES]; } Device;
typedef struct { u64 count, serial; Device devices[DEVICES]; } Board;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;

static Board *board;

int nvmlInitWithFlags(unsigned flags) {
    const char *path = getenv("NVML_STANDIN_STATE");
    int file = path ? open(path, O_RDONLY) : -1;
    if (file < 0) return NO_DRIVER;
    board = mmap(NULL, sizeof(Board), PROT_READ, MAP_SHARED, file, 0);
    close(file);
    return board == MAP_FAILED ? NO_DRIVER : OK;
}

int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = board->count; return OK; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12090; return OK; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "0.0-standin");
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (index >= board->count) return INVALID;
    *device = &board->devices[index];
    return (*device)->lost ? LOST : OK;
}

int nvmlDeviceGetName(Device *device, char *text, unsigned size) {
    snprintf(text, size, "Stand-in GPU");
    return OK;
}

int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
    snprintf(text, size, "GPU-%d000cafe-0000-0000-0000-%012llx", (int)(device - board->devices), board->serial);
    return OK;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = device->mig;
    return OK;
}

int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    u64 used = device->used + device->reserved;
    *memory = (Memory){device->total, device->total - used, used};
    return device->lost ? LOST : device->total ? OK : UNSUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(Device *device, Memory2 *memory) {
    u64 used = device->used;
    *memory = (Memory2){memory->version, device->total, device->reserved, device->total - used - device->reserved, used};
    return device->lost ? LOST : device->total ? OK : UNSUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, Process *processes) {
    unsigned room = *count;
    *count = 0;
    for (int slot = 0; slot < PROCESSES; slot++) {
        if (!device->pids[slot]) continue;
        if (*count < room) processes[*count] = (Process){device->pids[slot], device->sizes[slot]};
        ++*count;
    }
    return device->lost ? LOST : *count > room ? TOO_SMALL : OK;
}
