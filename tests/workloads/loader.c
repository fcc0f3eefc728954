// Loads a library before or after the test attaches, and calls its hsa_init at each line.
#include "workload.h"

#include <dlfcn.h>

int main(int argc, char **argv) {
    void *library = NULL;
    MODE("early") CHECK(library = dlopen(argv[2], RTLD_NOW));
    ready();
    MODE("late") {
        CHECK(library = dlopen(argv[2], RTLD_NOW));
        SAY("{}");
        await_line();
    }
    int (*init)(void) = (int (*)(void))dlsym(library, "hsa_init");
    do {
        int status = 0;
        REPEAT(5) status = init();
        SAY("{\"status\": %d}", status);
    } while (await_line());
    return 0;
}
