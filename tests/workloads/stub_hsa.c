// A library with the real HSA and marker names. Like ROCr, its HSA exports only forward through
// a table that a constructor fills.
#include "workload.h"

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

// The start of ROCr's own agent object.
static struct agent {
    long vtable, check;
    struct agent *self;
    unsigned node, is_cpu;
    long rest[4];
} agents[] = {{.self = &agents[0], .node = 0, .is_cpu = 1}, {.self = &agents[1], .node = 2}};

static int init(void) { return INIT_STATUS; }

static int iterate_agents(hsa_status_t (*visit)(hsa_agent_t, void *), void *data) {
    for (int i = 0; i < 2; i++) visit((hsa_agent_t){(uint64_t)&agents[i]}, data);
    return 0;
}

// A signal's handle is its address. The timeout is in nanoseconds.
static long wait_signal(volatile long *signal, int condition, long below, uint64_t timeout, int spin) {
    CHECK(condition == HSA_SIGNAL_CONDITION_LT);
    for (uint64_t start = now_ns(); *signal >= below && now_ns() - start < timeout;)
        if (!spin) sleep_ms(20);
    return *signal;
}

static int queue_create(long agent, int size, int type, void *callback, void *data, int private, int group, long *queue) {
    (void)agent, (void)size, (void)type, (void)callback, (void)data, (void)private, (void)group;
    return *queue = 0x7000, 0;
}

static int pool_allocate(long pool, size_t size, int flags, void **memory) {
    (void)pool, (void)flags;
    return (*memory = malloc(size)) ? 0 : HSA_STATUS_ERROR_OUT_OF_RESOURCES;
}

static int succeed(void) { return 0; }

static int refuse(void) { return HSA_STATUS_ERROR_INVALID_ARGUMENT; }

static void *slots[7];
static void **table __attribute__((used));

__attribute__((constructor)) static void fill_table(void) {
    void *targets[] = {init, iterate_agents, wait_signal, queue_create, pool_allocate, succeed, refuse};
    table = memcpy(slots, targets, sizeof slots);
}

#define FORWARD(name, slot) \
    __asm__(".text; .globl " #name "; .type " #name ", @function; .p2align 4; " #name ": .cfi_startproc;" \
            "mov table(%rip), %rax; jmp *8*" #slot "(%rax); .cfi_endproc; .size " #name ", .-" #name)

FORWARD(hsa_init, 0);
FORWARD(hsa_iterate_agents, 1);
FORWARD(hsa_signal_wait_scacquire, 2);
FORWARD(hsa_queue_create, 3);
FORWARD(hsa_amd_memory_pool_allocate, 4);
FORWARD(hsa_amd_memory_pool_free, 5);
FORWARD(hsa_queue_destroy, 5);
FORWARD(hsa_amd_memory_async_copy, 5);
FORWARD(hsa_executable_load_agent_code_object, 5);
FORWARD(hsa_signal_destroy, 5);
FORWARD(hsa_amd_call_from_the_future, 5);
FORWARD(hsa_ext_image_destroy, 6);
FORWARD(hsa_ext_program_destroy, 6);

static long markers;
void roctxMarkA(void) {}
int roctxRangePushA(void) { return markers += 1; }
int roctxRangePop(void) { return markers += 2; }
long roctxRangeStartA(void) { return markers += 3; }
void roctxRangeStop(void) { markers += 4; }
int rocprofsys_user_progress(void) { return markers += 5; }
int rocprofsys_causal_begin(void) { return markers += 6; }
int rocprofsys_causal_end(void) { return markers += 7; }
