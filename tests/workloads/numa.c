// Each of libnuma's 11 traced functions, and real moves on a host with two nodes.
#include "workload.h"

#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>

enum { PAGE = 4096, PAGES = 300 };

static char *touched_pages(long count) {
    char *memory = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, count * PAGE, MADV_NOHUGEPAGE);
    return memset(memory, 1, count * PAGE);
}

static void every_call(void) {
    char *plain = numa_alloc(PAGE), *local = numa_alloc_local(2 * PAGE);
    char *spread = numa_alloc_interleaved(3 * PAGE), *bound = numa_alloc_onnode(4 * PAGE, 0);
    char *grown = numa_realloc(local, 2 * PAGE, 5 * PAGE);
    unsigned long node_0 = 1, no_such_node = 1UL << 40;
    CHECK(!mbind(plain, PAGE, MPOL_PREFERRED, &node_0, 65, 0));
    CHECK(mbind(plain, PAGE, MPOL_BIND, &no_such_node, 65, 0) == -1);
    CHECK(!migrate_pages(0, 65, &node_0, &node_0));
    struct bitmask *nodes = numa_bitmask_setbit(numa_allocate_nodemask(), 0);
    CHECK(!numa_migrate_pages(0, nodes, nodes));
    void *pages[] = {plain, NULL};
    int targets[] = {0, 0}, status[2];
    CHECK(!move_pages(0, 2, pages, targets, status, MPOL_MF_MOVE));
    CHECK(!numa_move_pages(0, 1, pages, NULL, status, 0));
    numa_free(spread, 3 * PAGE);
    SAY("{\"plain\": \"%p\", \"local\": \"%p\", \"spread\": \"%p\", \"bound\": \"%p\", \"grown\": \"%p\"}", plain, local, spread, bound, grown);
}

static long kernel_count(void) {
    long count = 0;
    char line[99];
    FILE *file = fopen("/proc/vmstat", "r");
    while (fgets(line, sizeof line, file) && !sscanf(line, "pgmigrate_success %ld", &count)) {}
    fclose(file);
    return count;
}

static void moves(void) {
    unsigned long node_0 = 1, node_1 = 2;
    static void *pages[PAGES];
    static int targets[PAGES], status[PAGES];
    char *first = touched_pages(PAGES), *second = touched_pages(200);
    for (int i = 0; i < PAGES; i++) pages[i] = i < 3 ? NULL : first + i * PAGE, targets[i] = 1;
    long start = kernel_count();
    CHECK(!move_pages(0, PAGES, pages, targets, status, MPOL_MF_MOVE));
    long after_move = kernel_count();
    CHECK(!mbind(second, 200 * PAGE, MPOL_BIND, &node_1, 65, MPOL_MF_MOVE));
    long after_bind = kernel_count();
    CHECK(migrate_pages(0, 65, &node_1, &node_0) >= 0);
    SAY("{\"move_pages\": %ld, \"mbind\": %ld, \"migrate_pages\": %ld}", after_move - start, after_bind - after_move, kernel_count() - after_bind);
}

int main(int argc, char **argv) {
    CHECK(numa_available() >= 0);
    ready();
    MODE("every") every_call();
    MODE("moves") moves();
    MODE("occupy") {
        touched_pages(8192);
        for (long end = now_ns() + 500000000; now_ns() < end;) {}
        SAY("{}");
    }
    return linger();
}
