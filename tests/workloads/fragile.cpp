// Everything that a tracer could break, in a loop. Each line of input gets the tally so far, in
// which every figure must stay zero.
#include "workload.h"

#include <hsa/hsa.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <numaif.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <ucontext.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <mutex>
#include <vector>

static std::atomic<long> faults, interruptions;
static std::mutex shared;
static const char *program;

static void lock_and_allocate() {
    std::lock_guard<std::mutex> guard(shared);
    faults += std::vector<int>(1000, 7)[999] != 7;
}

static void fork_and_exec() {
    int status, child = fork();
    if (!child) execl(program, program, "child", nullptr), _exit(1);
    faults += waitpid(child, &status, 0) != child || status != 42 << 8;
}

static void throw_through_hsa() {
    try {
        hsa_iterate_agents([](hsa_agent_t, void *) -> hsa_status_t { throw 1; }, nullptr);
        faults++;
    } catch (int) {
    }
}

static void cancel_a_waiter() {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    struct Cleanup {
        bool *ran;
        ~Cleanup() { *ran = true, pthread_mutex_unlock(&mutex); }
    };
    bool cleaned = false;
    pthread_t waiter = spawn(
        [](void *ran) -> void * {
            pthread_mutex_lock(&mutex);
            Cleanup cleanup{static_cast<bool *>(ran)};
            for (;;) pthread_cond_wait(&never, &mutex);
        },
        &cleaned);
    pthread_cancel(waiter), pthread_join(waiter, nullptr);
    faults += !cleaned;
}

static void switch_fibers() {
    static ucontext_t fiber, home;
    static char stack[1 << 16];
    getcontext(&fiber);
    fiber.uc_stack.ss_sp = stack, fiber.uc_stack.ss_size = sizeof stack, fiber.uc_link = &home;
    makecontext(&fiber, [] { hsa_iterate_agents([](hsa_agent_t, void *) { return swapcontext(&fiber, &home), HSA_STATUS_SUCCESS; }, nullptr); }, 0);
    REPEAT(3) swapcontext(&home, &fiber);
}

static void sleep_uninterrupted() {
    timespec moment = {0, 500000};
    interruptions += poll(nullptr, 0, 1) < 0 && errno == EINTR;
    interruptions += nanosleep(&moment, nullptr) < 0 && errno == EINTR;
}

static void migrate() {
    unsigned long node_0 = 1;
    faults += migrate_pages(0, 65, &node_0, &node_0) != 0;
}

// Kills on the calls that the kernel's own uprobe trampolines make.
static void install_filter() {
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 335, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 336, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog filter = {5, rules};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

static struct Chore {
    void (*step)();
    std::atomic<long> rounds{0};
} chores[] = {{lock_and_allocate}, {lock_and_allocate}, {fork_and_exec}, {throw_through_hsa},
              {cancel_a_waiter}, {switch_fibers}, {sleep_uninterrupted}, {migrate}};

static void *repeat(void *own) {
    for (auto &chore = *static_cast<Chore *>(own);; chore.rounds++) chore.step(), sleep_ms(5);
}

int main(int argc, char **argv) {
    MODE("child") return lock_and_allocate(), 42;
    MODE("seccomp") install_filter();
    program = argv[0];
    for (auto &chore : chores) spawn(repeat, &chore);
    ready();
    do {
        // Each has then gone through whole rounds, however slow it is beside the others.
        std::vector<long> before;
        for (auto &chore : chores) before.push_back(chore.rounds);
        for (size_t i = 0; i < before.size(); i++)
            while (chores[i].rounds < before[i] + 3) sleep_ms(1);
        SAY("{\"faults\": %ld, \"interruptions\": %ld}", faults.load(), interruptions.load());
    } while (await_line());
    _exit(0);
}
