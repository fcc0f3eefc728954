// Calls Debian's HIP runtime, which finds no device here.
#include "workload.h"

int hipGetDeviceCount(int *), hipRuntimeGetVersion(int *);

int main(void) {
    int value, status = 0;
    ready();
    REPEAT(3) status = hipGetDeviceCount(&value);
    hipRuntimeGetVersion(&value);
    SAY("{\"status\": %d}", status);
    return linger();
}
