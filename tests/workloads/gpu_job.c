// A job on the stub HSA runtime.
#include "workload.h"

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <hsa/hsa_ext_finalize.h>
#include <hsa/hsa_ext_image.h>
#include <ucontext.h>

void roctxMarkA(const char *), roctxRangeStop(long);
int roctxRangePushA(const char *), roctxRangePop(void), hsa_amd_call_from_the_future(void);
int rocprofsys_user_progress(const char *), rocprofsys_causal_begin(const char *), rocprofsys_causal_end(const char *);
long roctxRangeStartA(const char *);

static hsa_agent_t agents[2];
static long pending = 1;
pthread_mutex_t stream_lock = PTHREAD_MUTEX_INITIALIZER;

static hsa_status_t keep_agent(hsa_agent_t agent, void *count) { return agents[(*(int *)count)++] = agent, 0; }

static long wait_ms(long ms, hsa_wait_state_t state) {
    return hsa_signal_wait_scacquire((hsa_signal_t){(uint64_t)&pending}, HSA_SIGNAL_CONDITION_LT, 1, ms * 1000000, state);
}

static void every_domain(void) {
    int count = 0;
    hsa_queue_t *queue;
    hsa_amd_memory_pool_t pool = {0x900};
    void *small, *large;
    hsa_loaded_code_object_t loaded;
    hsa_init();
    hsa_iterate_agents(keep_agent, &count);
    hsa_queue_create(agents[1], 1024, 1, NULL, NULL, 33, 44, &queue);
    roctxRangePushA("upload");
    hsa_amd_memory_pool_allocate(pool, 1000, 0, &small);
    hsa_amd_memory_pool_allocate(pool, 5000, 0, &large);
    CHECK(hsa_amd_memory_pool_allocate(pool, 1UL << 60, 0, &(void *){0}));
    REPEAT(3) hsa_amd_memory_async_copy(large, agents[1], small, agents[0], 1000, 2, NULL, (hsa_signal_t){0x5151});
    roctxRangePop();
    hsa_amd_memory_async_copy(small, agents[0], large, agents[1], 300, 0, NULL, (hsa_signal_t){0x5151});
    hsa_amd_memory_pool_free(small);
    hsa_executable_load_agent_code_object((hsa_executable_t){1}, agents[1], (hsa_code_object_reader_t){2}, NULL, &loaded);
    REPEAT(2) hsa_ext_image_destroy(agents[1], (hsa_ext_image_t){0});
    REPEAT(4) hsa_ext_program_destroy((hsa_ext_program_t){0});
    hsa_signal_destroy((hsa_signal_t){0x5151});
    hsa_amd_call_from_the_future();
    hsa_queue_destroy(queue);
    REPEAT(5) roctxMarkA("tick");
    rocprofsys_user_progress("step");
    rocprofsys_causal_begin("request");
    long range = roctxRangeStartA("waits"), start = now_ns();
    wait_ms(60, HSA_WAIT_STATE_BLOCKED);
    long middle = now_ns();
    wait_ms(60, HSA_WAIT_STATE_ACTIVE);
    long end = now_ns();
    roctxRangeStop(range);
    rocprofsys_causal_end("request");
    SAY("{\"small\": \"%p\", \"asleep_ns\": %ld, \"spinning_ns\": %ld}", small, middle - start, end - middle);
}

FRAME static void *synchronize_stream(void *unused) {
    pthread_mutex_lock(&stream_lock);
    SAY("{\"signal\": \"%p\", \"tid\": %d}", (void *)&pending, thread_id());
    while (wait_ms(100, HSA_WAIT_STATE_ACTIVE)) {}
    return unused;
}

FRAME static void *launch_kernel(void *unused) {
    pthread_mutex_lock(&stream_lock);
    return unused;
}

// A fiber leaves the thread inside a traced call, and comes back on another.
static ucontext_t fiber, first_thread, second_thread;

static hsa_status_t switch_away(hsa_agent_t agent, void *switched) {
    (void)agent;
    if (!(*(int *)switched)++) swapcontext(&fiber, &first_thread);
    return 0;
}

static void in_fiber(void) { hsa_iterate_agents(switch_away, &(int){0}); }

static void *resume(void *unused) { return swapcontext(&second_thread, &fiber), unused; }

int main(int argc, char **argv) {
    MODE("at_once") return hsa_init();
    ready();
    MODE("every") every_domain();
    MODE("stuck") {
        spawn(synchronize_stream, NULL);
        while (!pthread_mutex_trylock(&stream_lock)) pthread_mutex_unlock(&stream_lock), sleep_ms(1);
        REPEAT(2) spawn(launch_kernel, NULL);
    }
    // Each step of 50 ms has this much on the GPU, and waits for the other ranks for the rest.
    MODE("rank") for (SAY("{}");; sleep_ms(50 - atol(argv[2]))) wait_ms(atol(argv[2]), HSA_WAIT_STATE_ACTIVE);
    MODE("fibers") {
        static char stack[1 << 16];
        REPEAT(20) {
            getcontext(&fiber);
            fiber.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
            fiber.uc_link = &second_thread;
            makecontext(&fiber, in_fiber, 0);
            swapcontext(&first_thread, &fiber);
            pthread_join(spawn(resume, NULL), NULL);
        }
        SAY("{}");
    }
    MODE("marks") {
        for (int i = 2; i < argc; i++) roctxRangePushA(argv[i]), sleep_ms(2);
        pthread_setname_np(pthread_self(), argv[2]);
        for (int i = 2; i < argc; i++) roctxRangePop();
        SAY("{}");
    }
    return linger();
}
