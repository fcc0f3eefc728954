// Signals and pools on the real ROCr, which needs the KFD driver but no GPU.
#include "workload.h"

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

static hsa_signal_t done;

static hsa_status_t keep_agent(hsa_agent_t agent, void *kept) { return *(hsa_agent_t *)kept = agent, 0; }

static hsa_status_t keep_pool(hsa_amd_memory_pool_t pool, void *kept) {
    return *(hsa_amd_memory_pool_t *)kept = pool, HSA_STATUS_INFO_BREAK;
}

static void *complete(void *unused) {
    sleep_ms(400);
    hsa_signal_store_screlease(done, 0);
    return unused;
}

FRAME static long timed_wait(hsa_wait_state_t state) {
    hsa_signal_store_screlease(done, 1);
    pthread_t helper = spawn(complete, NULL);
    long start = now_ns();
    while (hsa_signal_wait_scacquire(done, HSA_SIGNAL_CONDITION_LT, 1, UINT64_MAX, state)) {}
    long waited = now_ns() - start;
    pthread_join(helper, NULL);
    return waited;
}

int main(void) {
    hsa_agent_t agent;
    hsa_amd_memory_pool_t pool;
    void *memory[3];
    ready();
    hsa_status_t status = hsa_init();
    if (status) return SAY("{\"status\": %d}", status), linger();
    hsa_iterate_agents(keep_agent, &agent);
    unsigned node;
    CHECK(!hsa_agent_get_info(agent, HSA_AGENT_INFO_NODE, &node));
    hsa_amd_agent_iterate_memory_pools(agent, keep_pool, &pool);
    for (int i = 0; i < 3; i++) CHECK(!hsa_amd_memory_pool_allocate(pool, (i + 1) << 20, 0, &memory[i]));
    CHECK(!hsa_amd_memory_pool_free(memory[1]) && !hsa_signal_create(1, 0, NULL, &done));
    long waited = timed_wait(HSA_WAIT_STATE_ACTIVE) + timed_wait(HSA_WAIT_STATE_BLOCKED);
    SAY("{\"status\": 0, \"signal\": \"%#lx\", \"waited_ns\": %ld, \"node\": %u}", done.handle, waited, node);
    return linger();
}
