// Programs that hang, and some that only look as if they could.
#include "workload.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <signal.h>
#include <semaphore.h>

pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER, ledger = PTHREAD_MUTEX_INITIALIZER;
pthread_rwlock_t table = PTHREAD_RWLOCK_INITIALIZER;
pthread_cond_t work = PTHREAD_COND_INITIALIZER;
pthread_spinlock_t spinner;
static pthread_barrier_t both;
static volatile int tids[3];

FRAME static void *deposit(void *unused) {
    tids[0] = thread_id();
    pthread_mutex_lock(&accounts);
    pthread_barrier_wait(&both);
    pthread_mutex_lock(&ledger);
    return unused;
}

FRAME static void *audit(void *unused) {
    tids[1] = thread_id();
    pthread_mutex_lock(&ledger);
    pthread_barrier_wait(&both);
    pthread_mutex_lock(&accounts);
    return unused;
}

FRAME static void *bystander(void *unused) { return pthread_mutex_lock(&ledger), unused; }

static void *hold(void *stay) {
    tids[0] = thread_id();
    pthread_mutex_lock(&accounts);
    pthread_rwlock_wrlock(&table);
    pthread_spin_lock(&spinner);
    tids[1] = 1;
    while (stay) pause();
    return NULL;
}

FRAME static void *read_table(void *unused) { return pthread_rwlock_rdlock(&table), unused; }

FRAME static void *spin(void *unused) { return pthread_spin_lock(&spinner), unused; }

FRAME static void *idle_worker(void *unused) {
    pthread_mutex_lock(&ledger);
    for (;;) pthread_cond_wait(&work, &ledger);
    return unused;
}

// A rank's steps are 50 ms long. It works for part of each, and waits for the others for the rest.
FRAME static void all_reduce(long ms) { sleep_ms(ms); }

FRAME static void load_batch(void) { pthread_mutex_lock(&ledger), pthread_mutex_lock(&ledger); }

static void train(const char *behaviour) {
    SAY("{}");
    if (!strcmp(behaviour, "hung")) load_batch();
    if (!strcmp(behaviour, "waiting")) all_reduce(3600000);
    for (long ms = atol(behaviour);; all_reduce(50 - ms))
        for (long end = now_ns() + ms * 1000000; now_ns() < end;) {}
}

static void *hold_stdio(void *unused) {
    flockfile(stdin);
    tids[1] = 1;
    pause();
    return unused;
}

FRAME static void *read_remotely(void *page) {
    int memory = open("/proc/self/mem", O_RDONLY);
    pthread_barrier_wait(&both);
    return (void *)pread(memory, &(char){0}, 1, (off_t)page);
}

static void lock_both(pthread_mutex_t *first, pthread_mutex_t *second, pthread_barrier_t *between) {
    pthread_mutex_lock(first);
    if (between) pthread_barrier_wait(between);
    pthread_mutex_lock(second);
    pthread_mutex_unlock(second);
    pthread_mutex_unlock(first);
}

static void *change_order(void *unused) {
    for (;;) {
        pthread_mutex_t *pair = calloc(2, sizeof *pair);
        lock_both(pair, pair + 1, NULL);
        lock_both(pair + 1, pair, NULL);
        free(pair);
        usleep(200);
    }
    return unused;
}

// A child that dies with its parent, so that a failed test leaves nothing behind.
static int fork_child(void) {
    int child = fork();
    if (!child) prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

static int shared_deadlock(void) {
    struct { pthread_mutex_t locks[2]; pthread_barrier_t both; } *shared;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutexattr_t mutex;
    pthread_barrierattr_t barrier;
    pthread_mutexattr_init(&mutex), pthread_mutexattr_setpshared(&mutex, 1);
    pthread_barrierattr_init(&barrier), pthread_barrierattr_setpshared(&barrier, 1);
    pthread_barrier_init(&shared->both, &barrier, 2);
    for (int i = 0; i < 2; i++) pthread_mutex_init(&shared->locks[i], &mutex);
    for (int i = 0; i < 2; i++) {
        int child = fork_child();
        if (!child) lock_both(&shared->locks[i], &shared->locks[!i], &shared->both);
        tids[i] = child;
    }
    return tids[0];
}

int main(int argc, char **argv) {
    int child = 0;
    pthread_barrier_init(&both, NULL, 2);
    pthread_spin_init(&spinner, 0);
    ready();
    MODE("rank") train(argv[2]);
    MODE("deadlock") {
        spawn(deposit, NULL), spawn(audit, NULL);
        while (!tids[0] || !tids[1] || !ledger.__data.__owner) sleep_ms(1);
        REPEAT(3) spawn(bystander, NULL);
    }
    MODE("shared") child = shared_deadlock();
    MODE("exited") pthread_join(spawn(hold, NULL), NULL), spawn(read_table, NULL);
    MODE("forked") {
        spawn(hold, argv);
        while (!tids[1]) sleep_ms(1);
        if (!(child = fork_child())) pthread_mutex_lock(&accounts);
    }
    // A raw fork skips the handler with which glibc would reset this ownerless lock.
    MODE("forked_ownerless") {
        spawn(hold_stdio, NULL);
        while (!tids[1]) sleep_ms(1);
        if (!(child = syscall(SYS_fork))) prctl(PR_SET_PDEATHSIG, SIGKILL), flockfile(stdin);
    }
    MODE("spins") {
        spawn(hold, argv);
        while (!tids[1]) sleep_ms(1);
        spawn(spin, NULL);
    }
    // As under a hung driver, nothing can have its address space: a reader of a file that never
    // answers holds the lock, and a writer queues behind it.
    MODE("wedged") {
        int file = open(argv[2], O_RDONLY);
        void *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE, file, 0);
        close(file), spawn(read_remotely, page);
        SAY("{}"), await_line(), pthread_barrier_wait(&both), sleep_ms(500), SAY("{}");
        munmap(page, 4096);
    }
    MODE("healthy") {
        if (argc < 4) spawn(change_order, NULL);
        REPEAT(argc > 2 ? atol(argv[2]) : 4) spawn(idle_worker, NULL);
    }
    SAY("{\"tids\": [%d, %d], \"child\": %d, \"accounts\": \"%p\", \"ledger\": \"%p\"}", tids[0], tids[1], child, (void *)&accounts, (void *)&ledger);
    _exit(linger());
}
