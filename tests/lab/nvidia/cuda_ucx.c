/* The rest of libcuda.so.1 that UCX and cuda.core call. They load it wherever they find it, so it
 * must let them start and send host memory. There is no device memory. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_SUPPORTED = 801 };

static int unsupported(void) { return NOT_SUPPORTED; }

/* cuda.core finds every function through this one, and insists that all exist. */
int cuGetProcAddress_v2(const char *name, void **function, int version, size_t flags, int *status) {
    (void)version, (void)flags;
    Dl_info self;
    dladdr((void *)cuGetProcAddress_v2, &self);
    void *library = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    *function = dlsym(library, second) ?: dlsym(library, name) ?: (void *)unsupported;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value) { return *value = 0, SUCCESS; }

int cuDevicePrimaryCtxRelease_v2(void) { return SUCCESS; }

int cuCtxSynchronize_v2(void) { return SUCCESS; }

/* This is how the driver says that a pointer is plain host memory. */
int cuPointerGetAttribute(void) { return INVALID_VALUE; }

#define UNSUPPORTED(name) int name(void) __attribute__((alias("unsupported")));

UNSUPPORTED(cuCtxGetDevice)
UNSUPPORTED(cuCtxGetId)
UNSUPPORTED(cuCtxPopCurrent_v2)
UNSUPPORTED(cuCtxPushCurrent_v2)
UNSUPPORTED(cuDeviceGetName)
UNSUPPORTED(cuDeviceGetUuid_v2)
UNSUPPORTED(cuDevicePrimaryCtxGetState)
UNSUPPORTED(cuDeviceTotalMem_v2)
UNSUPPORTED(cuMemAlloc_v2)
UNSUPPORTED(cuMemGetAddressRange_v2)
UNSUPPORTED(cuMemHostRegister_v2)
UNSUPPORTED(cuMemHostUnregister)
UNSUPPORTED(cuPointerGetAttributes)
UNSUPPORTED(cuStreamCreate)
