// Threaded programs whose true causal profile can be measured.
//
//   cc -O2 -g -fopenmp shapes.c -o shapes
//   ./shapes SHAPE SECONDS [REGION PERCENT]
//
// Each shape calls progress_point() once per unit of work and prints its rate.
// REGION (a or b) and PERCENT really remove that share of work_a or work_b, so
// the true program speedup is 1 - rate_before / rate_after.
// For Coz, add -DWITH_COZ -gdwarf-4 -gno-variable-location-views -ldl.
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_COZ
#include <coz.h>
#else
#define COZ_PROGRESS
#endif

static double scale_a = 1, scale_b = 1;
static atomic_long visits;

// One unit is roughly a microsecond of dependent multiplies.
#define BURN(units) \
    for (unsigned long n = (units) * 800, x = 3; n; n--) { x = x * x + 1; __asm__ volatile("" : "+r"(x)); }

__attribute__((noipa)) void work_a(long units) { BURN(units * scale_a) }
__attribute__((noipa)) void work_b(long units) { BURN(units * scale_b) }
__attribute__((noipa)) void progress_point(void) { visits++; COZ_PROGRESS; }

typedef void *(*body)(void *);

static pthread_t spawn(body run) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, NULL)) abort();
    return thread;
}

// From half of the units to one and a half times as many.
static long about(long units) {
    static __thread unsigned seed;
    if (!seed) seed = gettid();
    return units / 2 + rand_r(&seed) % units;
}

// race: fork two threads and join both. Speeding up a helps until b is the slower.
static void *race_a(void *unused) { work_a(10000); return unused; }
static void *race_b(void *unused) { work_b(8000); return unused; }
static void *race(void *unused) {
    for (;;) {
        pthread_t a = spawn(race_a), b = spawn(race_b);
        pthread_join(a, NULL);
        pthread_join(b, NULL);
        progress_point();
    }
    return unused;
}

// barrier: two threads of unequal work meet after every step.
static pthread_barrier_t step;
static void *barrier_b(void *unused) {
    for (;;) { work_b(2800); pthread_barrier_wait(&step); }
    return unused;
}
static void *barrier(void *unused) {
    pthread_barrier_init(&step, NULL, 2);
    spawn(barrier_b);
    for (;;) { work_a(4000); pthread_barrier_wait(&step); progress_point(); }
    return unused;
}

// pipeline: a fast producer (a) feeds a slow consumer (b) through a bounded queue.
static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int queued;
static void move_item(int blocked_at, int change) {
    pthread_mutex_lock(&guard);
    while (queued == blocked_at) pthread_cond_wait(&changed, &guard);
    queued += change;
    pthread_mutex_unlock(&guard);
    pthread_cond_signal(&changed);
}
static void *producer(void *unused) {
    for (;;) { work_a(1200); move_item(4, +1); }
    return unused;
}
static void *pipeline(void *unused) {
    spawn(producer);
    for (;;) { move_item(0, -1); work_b(2000); progress_point(); }
    return unused;
}

// lock: two threads do a inside one mutex and b outside it.
static void *locker(void *unused) {
    for (;;) {
        pthread_mutex_lock(&guard);
        work_a(2000);
        pthread_mutex_unlock(&guard);
        work_b(1200);
        progress_point();
    }
    return unused;
}
static void *lock(void *unused) { spawn(locker); return locker(unused); }

// io: one thread works (a), then sleeps; a busy thread (b) is irrelevant to progress.
static void *bystander(void *unused) {
    for (;;) work_b(1000);
    return unused;
}
static void *io(void *unused) {
    spawn(bystander);
    for (;;) { work_a(2000); usleep(2000); progress_point(); }
    return unused;
}

// crowd: a barrier of six threads, more than there are cores. Half do a and half do b.
static void *crowd_member(void *role) {
    for (;;) {
        if ((long)role % 2) work_b(2000); else work_a(3000);
        if (pthread_barrier_wait(&step) == PTHREAD_BARRIER_SERIAL_THREAD) progress_point();
    }
    return role;
}
static void *crowd(void *unused) {
    pthread_barrier_init(&step, NULL, 6);
    for (long role = 1; role < 6; role++) pthread_create(&(pthread_t){0}, NULL, crowd_member, (void *)role);
    return crowd_member(unused);
}

// pool: independent workers, far more than there are cores.
static void *pool_worker(void *unused) {
    for (;;) { work_a(1500); work_b(500); progress_point(); }
    return unused;
}
static void *pool(void *unused) {
    for (int i = 1; i < (getenv("WORKERS") ? atoi(getenv("WORKERS")) : 8); i++) spawn(pool_worker);
    return pool_worker(unused);
}

// processes: a child (a) answers its parent's requests over pipes, while the parent does b.
static void *processes(void *unused) {
    int requests[2], replies[2];
    char byte = 0;
    if (pipe(requests) || pipe(replies)) abort();
    if (!fork()) {
        close(requests[1]);
        while (read(requests[0], &byte, 1) == 1) { work_a(3000); if (write(replies[1], &byte, 1) != 1) break; }
        _exit(0);
    }
    while (write(requests[1], &byte, 1) == 1) {
        work_b(1800);
        if (read(replies[0], &byte, 1) != 1) abort();
        progress_point();
    }
    return unused;
}

// spin: like barrier, but the threads spin until the other has arrived.
static atomic_long arrivals;
__attribute__((noipa)) static void spin_until_both(long round) {
    for (arrivals++; arrivals < 2 * round;) __builtin_ia32_pause();
}
static void *spin_b(void *unused) {
    for (long round = 1;; round++) { work_b(3000); spin_until_both(round); }
    return unused;
}
static void *spin(void *unused) {
    spawn(spin_b);
    for (long round = 1;; round++) { work_a(5000); spin_until_both(round); progress_point(); }
    return unused;
}

// phases: a serial part (a), then a part that two new threads share (b).
static void *phase_b(void *unused) { work_b(3000); return unused; }
static void *phases(void *unused) {
    for (;;) {
        work_a(2000);
        pthread_t first = spawn(phase_b), second = spawn(phase_b);
        pthread_join(first, NULL);
        pthread_join(second, NULL);
        progress_point();
    }
    return unused;
}

// readers: two threads read (b) under one rwlock, and one of them also writes (a).
static pthread_rwlock_t table = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static void *reader(void *writes) {
    for (;;) {
        pthread_rwlock_rdlock(&table);
        work_b(2500);
        pthread_rwlock_unlock(&table);
        if (writes) { pthread_rwlock_wrlock(&table); work_a(1500); pthread_rwlock_unlock(&table); }
        progress_point();
    }
    return writes;
}
static void *readers(void *unused) { spawn(reader); return reader(&table), unused; }

// relay: three threads pass one token on semaphores, so only one works at a time.
static sem_t batons[3];
static void *runner(void *leg) {
    for (long own = (long)leg;; sem_post(&batons[(own + 1) % 3])) {
        sem_wait(&batons[own]);
        if (own) work_b(700); else { work_a(2600); progress_point(); }
    }
    return leg;
}
static void *relay(void *first) {
    for (int leg = 0; leg < 3; leg++) sem_init(&batons[leg], 0, leg == 0);
    for (long leg = 1; leg < 3; leg++) pthread_create(&(pthread_t){0}, NULL, runner, (void *)leg);
    return runner(first);
}

// prefetch: a loader waits for its disk and decodes (a) the next batch during a step (b).
static void *load(void *unused) {
    for (;;) { sem_wait(&batons[0]); usleep(1500); work_a(3500); sem_post(&batons[1]); }
    return unused;
}
static void *prefetch(void *unused) {
    sem_init(&batons[0], 0, 2), sem_init(&batons[1], 0, 0);
    spawn(load);
    for (;;) { sem_wait(&batons[1]); work_b(3200); sem_post(&batons[0]); progress_point(); }
    return unused;
}

// spinlock: two threads do a under a spin lock and b outside it.
static pthread_spinlock_t busy;
static void *spin_locker(void *unused) {
    for (;;) {
        pthread_spin_lock(&busy);
        work_a(2400);
        pthread_spin_unlock(&busy);
        work_b(1500);
        progress_point();
    }
    return unused;
}
static void *spinlock(void *unused) { pthread_spin_init(&busy, 0); spawn(spin_locker); return spin_locker(unused); }

// scatter: a parent prepares a step (a), and four processes, more than there are cores, do it (b).
static void *scatter(void *unused) {
    int orders[4][2], results[2];
    char byte = 0;
    if (pipe(results)) abort();
    for (int i = 0; i < 4; i++) {
        if (pipe(orders[i])) abort();
        if (fork()) continue;
        close(orders[i][1]);
        while (read(orders[i][0], &byte, 1) == 1) { work_b(2000); if (write(results[1], &byte, 1) != 1) break; }
        _exit(0);
    }
    for (;;) {
        work_a(2500);
        for (int i = 0; i < 4; i++) if (write(orders[i][1], &byte, 1) != 1) abort();
        for (int i = 0; i < 4; i++) if (read(results[0], &byte, 1) != 1) abort();
        progress_point();
    }
    return unused;
}

// server: five clients think (b), pause, and queue for one mutex (a).
static void *client(void *unused) {
    for (;;) {
        work_b(1800);
        usleep(3000);
        pthread_mutex_lock(&guard);
        work_a(1000);
        pthread_mutex_unlock(&guard);
        progress_point();
    }
    return unused;
}
static void *server(void *unused) {
    for (int i = 1; i < 5; i++) spawn(client);
    return client(unused);
}

// logger: a thread works (a) and logs under a mutex, which a flusher (b) holds now and then.
static void *flusher(void *unused) {
    for (;;) { usleep(9000); pthread_mutex_lock(&guard); work_b(1500); pthread_mutex_unlock(&guard); }
    return unused;
}
static void *logger(void *unused) {
    spawn(flusher);
    for (;;) { work_a(2000); pthread_mutex_lock(&guard); progress_point(); pthread_mutex_unlock(&guard); }
    return unused;
}

// dispatch: one thread prepares items (a) for three workers (b), more than there are cores.
static sem_t full[2], room[2];
static void put_item(int queue) { sem_wait(&room[queue]); sem_post(&full[queue]); }
static void take_item(int queue) { sem_wait(&full[queue]); sem_post(&room[queue]); }
static void *item_worker(void *unused) {
    for (;;) { take_item(0); work_b(about(2500)); progress_point(); }
    return unused;
}
static void *dispatch(void *unused) {
    sem_init(&room[0], 0, 4);
    for (int i = 0; i < 3; i++) spawn(item_worker);
    for (;;) { work_a(1200); put_item(0); }
    return unused;
}

// stages: a pipeline of three threads (a, b and a again), more than there are cores.
static void *first_stage(void *unused) {
    for (;;) { work_a(1000); put_item(0); }
    return unused;
}
static void *second_stage(void *unused) {
    for (;;) { take_item(0); work_b(2500); put_item(1); }
    return unused;
}
static void *stages(void *unused) {
    sem_init(&room[0], 0, 3), sem_init(&room[1], 0, 3);
    spawn(first_stage), spawn(second_stage);
    for (;;) { take_item(1); work_a(2200); progress_point(); }
    return unused;
}

// openmp: a serial part (a) and a parallel loop (b), each about as short as a sampling period.
static void *openmp(void *unused) {
    for (;; progress_point()) {
        work_a(1500);
#pragma omp parallel for schedule(dynamic) num_threads(2)
        for (int i = 0; i < 7; i++) work_b(700);
    }
    return unused;
}

// hotspin: like spinlock, but each turn takes microseconds.
static void *hot_locker(void *unused) {
    for (;; progress_point())
        for (int i = 0; i < 100; i++) {
            pthread_spin_lock(&busy);
            work_a(6);
            pthread_spin_unlock(&busy);
            work_b(about(7));
        }
    return unused;
}
static void *hotspin(void *unused) { pthread_spin_init(&busy, 0); spawn(hot_locker); return hot_locker(unused); }

// sharded: three threads parse (b), and update (a) one of two tables, each under its own mutex.
static pthread_mutex_t shards[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};
static void *updater(void *unused) {
    for (;; progress_point()) {
        pthread_mutex_t *shard = &shards[about(100) % 2];
        work_b(about(1000));
        pthread_mutex_lock(shard);
        work_a(about(1200));
        pthread_mutex_unlock(shard);
    }
    return unused;
}
static void *sharded(void *unused) { spawn(updater), spawn(updater); return updater(unused); }

#include "shapes_more.h"
#include "shapes_unseen.h"

static const struct { const char *name; body run; } shapes[] = {
    {"race", race}, {"barrier", barrier}, {"pipeline", pipeline}, {"lock", lock}, {"io", io},
    {"crowd", crowd}, {"pool", pool}, {"processes", processes}, {"spin", spin}, {"phases", phases},
    {"readers", readers}, {"relay", relay}, {"prefetch", prefetch}, {"spinlock", spinlock},
    {"scatter", scatter}, {"server", server}, {"logger", logger}, {"dispatch", dispatch},
    {"stages", stages}, {"openmp", openmp}, {"hotspin", hotspin}, {"tasks", tasks}, {"ranks", ranks},
    {"loader", loader}, {"sharded", sharded}, {"rpc", rpc}, {"team", team}, {"cache", cache},
    {"jobs", jobs}, {"ring", ring}, {"checkpoint", checkpoint}, {"solver", solver}, {"accounts", accounts},
};

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc == 5) *(argv[3][0] == 'a' ? &scale_a : &scale_b) = 1 - atof(argv[4]) / 100;
    for (size_t i = 0; (argc == 3 || argc == 5) && i < sizeof shapes / sizeof *shapes; i++) {
        if (strcmp(argv[1], shapes[i].name)) continue;
        double start = now();
        spawn(shapes[i].run);
        while (now() - start < atof(argv[2])) usleep(50000);
        printf("%.2f visits/s\n", visits / (now() - start));
        return 0;
    }
    fprintf(stderr, "usage: shapes SHAPE SECONDS [a|b PERCENT]\n");
    return 2;
}
