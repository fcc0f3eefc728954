// More shapes, with work of varying size.
#include <omp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <signal.h>

static int is_child(void) { return !fork() && !prctl(PR_SET_PDEATHSIG, SIGKILL); }
static void put(int descriptor) { if (write(descriptor, "", 1) != 1) _exit(0); }
static void get(int descriptor) { if (read(descriptor, &(char){0}, 1) != 1) _exit(0); }

// tasks: a thread plans a step (a), hands ten tasks (b) to four workers, and waits for them all.
static pthread_cond_t finished = PTHREAD_COND_INITIALIZER;
static int unfinished;
static void *task_worker(void *unused) {
    for (pthread_mutex_lock(&guard);;) {
        while (!queued) pthread_cond_wait(&changed, &guard);
        queued--;
        pthread_mutex_unlock(&guard);
        work_b(about(900));
        pthread_mutex_lock(&guard);
        if (!--unfinished) pthread_cond_signal(&finished);
    }
    return unused;
}
static void *tasks(void *unused) {
    for (int i = 0; i < 4; i++) spawn(task_worker);
    for (;; progress_point()) {
        work_a(2000);
        pthread_mutex_lock(&guard);
        queued = unfinished = 10;
        pthread_cond_broadcast(&changed);
        while (unfinished) pthread_cond_wait(&finished, &guard);
        pthread_mutex_unlock(&guard);
    }
    return unused;
}

// ranks: two processes compute (b) and spin on shared memory to meet. The first also reports (a).
static void *ranks(void *unused) {
    atomic_long *arrived = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int rank = is_child();
    for (long step = 1;; step++) {
        work_b(rank ? 7000 : 6000);
        if (!rank) work_a(3000);
        for (++*arrived; *arrived < 2 * step;) __builtin_ia32_pause();
        if (!rank) progress_point();
    }
    return unused;
}

// loader: three processes read and decode (a) batches, at most four ahead of a training loop (b).
static void *loader(void *unused) {
    int wanted[2], ready[2];
    if (pipe(wanted) || pipe(ready)) abort();
    for (int i = 0; i < 3; i++)
        if (is_child()) for (;; put(ready[1])) { get(wanted[0]); usleep(1000); work_a(about(5000)); }
    for (int i = 0; i < 4; i++) put(wanted[1]);
    for (;; progress_point()) { get(ready[0]); put(wanted[1]); work_b(2500); }
    return unused;
}

// cache: three threads look up (b) under an rwlock, and on one miss in five fill it (a) alone.
static void *looker(void *unused) {
    for (;; progress_point()) {
        pthread_rwlock_rdlock(&table);
        work_b(about(800));
        pthread_rwlock_unlock(&table);
        if (about(100) % 5) continue;
        pthread_rwlock_wrlock(&table);
        work_a(about(1500));
        pthread_rwlock_unlock(&table);
    }
    return unused;
}
static void *cache(void *unused) { spawn(looker), spawn(looker); return looker(unused); }

// rpc: a client builds a request (a), and a server process reads its disk and answers (b).
static void *rpc(void *unused) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) abort();
    if (is_child()) for (;; put(ends[1])) { get(ends[1]); usleep(700); work_b(about(1600)); }
    for (;; progress_point()) { work_a(about(2200)); put(ends[0]); get(ends[0]); }
    return unused;
}

// team: four OpenMP threads, more than there are cores, compute (b) and then add up in turn (a).
static void *team(void *unused) {
    for (;; progress_point()) {
#pragma omp parallel num_threads(4)
        {
            work_b(2000 + 400 * omp_get_thread_num());
#pragma omp critical
            work_a(700);
        }
    }
    return unused;
}
