// Known numbers of pthread calls.
#include "workload.h"

#include <errno.h>
#include <sys/wait.h>

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
pthread_cond_t cond = PTHREAD_COND_INITIALIZER;
pthread_spinlock_t spin;
pthread_barrier_t barrier;
static const struct timespec past = {0, 0};

#ifndef NO_OLD_VERSIONS
int old_cond_init(pthread_cond_t *, void *);
int old_cond_signal(pthread_cond_t *);
int old_cond_timedwait(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);
__asm__(".symver old_cond_init, pthread_cond_init@GLIBC_2.2.5");
__asm__(".symver old_cond_signal, pthread_cond_signal@GLIBC_2.2.5");
__asm__(".symver old_cond_timedwait, pthread_cond_timedwait@GLIBC_2.2.5");
#else
#define old_cond_init pthread_cond_init
#define old_cond_signal pthread_cond_signal
#define old_cond_timedwait pthread_cond_timedwait
#endif

static void *pairs(void *count) {
    pthread_mutex_t own = PTHREAD_MUTEX_INITIALIZER;
    REPEAT((long)count) {
        pthread_mutex_lock(&own);
        pthread_mutex_unlock(&own);
    }
    return NULL;
}

static void every_lock_call(void) {
    REPEAT(11) CHECK(!pthread_mutex_lock(&mutex) && !pthread_mutex_unlock(&mutex));
    REPEAT(3) CHECK(!pthread_mutex_timedlock(&mutex, &past) && !pthread_mutex_unlock(&mutex));
    CHECK(!pthread_mutex_trylock(&mutex));
    REPEAT(4) CHECK(pthread_mutex_trylock(&mutex) == EBUSY);
    REPEAT(6) CHECK(pthread_cond_timedwait(&cond, &mutex, &past) == ETIMEDOUT);
    pthread_mutex_unlock(&mutex);
    REPEAT(7) pthread_cond_signal(&cond);
    REPEAT(8) pthread_cond_broadcast(&cond);

    REPEAT(12) CHECK(!pthread_rwlock_rdlock(&rwlock) && !pthread_rwlock_unlock(&rwlock));
    CHECK(!pthread_rwlock_timedrdlock(&rwlock, &past));
    REPEAT(2) CHECK(pthread_rwlock_trywrlock(&rwlock) == EBUSY);
    REPEAT(3) CHECK(pthread_rwlock_timedwrlock(&rwlock, &past) == ETIMEDOUT);
    pthread_rwlock_unlock(&rwlock);
    CHECK(!pthread_rwlock_wrlock(&rwlock));
    REPEAT(5) CHECK(pthread_rwlock_tryrdlock(&rwlock) == EBUSY);
    pthread_rwlock_unlock(&rwlock);

    REPEAT(13) CHECK(!pthread_spin_lock(&spin) && !pthread_spin_unlock(&spin));
    CHECK(!pthread_spin_trylock(&spin) && pthread_spin_trylock(&spin) == EBUSY);
    pthread_spin_unlock(&spin);
    REPEAT(9) pthread_barrier_wait(&barrier);
#if __GLIBC_PREREQ(2, 30)
    CHECK(!pthread_mutex_clocklock(&mutex, CLOCK_MONOTONIC, &past));
    CHECK(pthread_cond_clockwait(&cond, &mutex, CLOCK_MONOTONIC, &past) == ETIMEDOUT);
    pthread_mutex_unlock(&mutex);
    CHECK(!pthread_rwlock_clockrdlock(&rwlock, CLOCK_MONOTONIC, &past));
    CHECK(pthread_rwlock_clockwrlock(&rwlock, CLOCK_MONOTONIC, &past) == ETIMEDOUT);
    pthread_rwlock_unlock(&rwlock);
#endif
}

static void both_versions(void) {
    static pthread_cond_t old;
    old_cond_init(&old, NULL);
    REPEAT(5) old_cond_signal(&old);
    REPEAT(7) pthread_cond_signal(&cond);
    pthread_mutex_lock(&mutex);
    REPEAT(2) CHECK(old_cond_timedwait(&old, &mutex, &past) == ETIMEDOUT);
    REPEAT(3) CHECK(pthread_cond_timedwait(&cond, &mutex, &past) == ETIMEDOUT);
    pthread_mutex_unlock(&mutex);
}

static void *elder(void *unused) {
    pthread_setname_np(pthread_self(), "elder");
    pause();
    return unused;
}

static void *newcomer(void *unused) {
    cpu_set_t cpus = {0};
    CPU_SET(0, &cpus);
    CHECK(!pthread_setname_np(pthread_self(), "newcomer"));
    CHECK(!pthread_setaffinity_np(pthread_self(), sizeof cpus, &cpus));
    pthread_exit(unused);
}

static void *after_the_leader(void *unused) {
    await_line();
    pairs((void *)50);
    SAY("{}");
    exit(linger());
    return unused;
}

static void *exec_from_thread(void *program) {
    execl(program, program, "rounds", NULL);
    abort();
}

int main(int argc, char **argv) {
    pthread_spin_init(&spin, 0);
    pthread_barrier_init(&barrier, NULL, 1);
    MODE("at_once") return pairs((void *)atol(argv[2])), 7;
    pthread_t old_thread = 0;
    MODE("threads") old_thread = spawn(elder, NULL);
    ready();

    MODE("every") every_lock_call();
    MODE("versions") both_versions();
    MODE("threads") {
        pthread_t new_thread = spawn(newcomer, (void *)0x2a);
        pthread_join(new_thread, NULL);
        SAY("{\"elder\": \"%#lx\", \"newcomer\": \"%#lx\"}", old_thread, new_thread);
        return linger();
    }
    MODE("flood") {
        pthread_t threads[8];
        for (int i = 0; i < 8; i++) threads[i] = spawn(pairs, (void *)atol(argv[2]));
        for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
    }
    MODE("rounds") {
        do {
            pairs((void *)10);
            REPEAT(3) pthread_cond_signal(&cond);
            SAY("{}");
        } while (await_line());
        return 0;
    }
    MODE("children") REPEAT(atol(argv[2])) {
        if (!fork()) {
            REPEAT(10) pthread_cond_signal(&cond);
            execl(argv[0], argv[0], "at_once", "1000", NULL);
        }
        wait(NULL);
    }
    MODE("leader_exits") {
        spawn(after_the_leader, NULL);
        SAY("{}");
        pthread_exit(NULL);
    }
    MODE("thread_execs") pthread_join(spawn(exec_from_thread, argv[0]), NULL);
    MODE("busy_joins") for (long end = now_ns() + atol(argv[2]) * 1000000; now_ns() < end;) {
        static pthread_t sleeper;
        if (!sleeper) sleeper = spawn(elder, NULL);
        CHECK(pthread_tryjoin_np(sleeper, NULL) == EBUSY);
    }
    SAY("{\"mutex\": \"%p\", \"rwlock\": \"%p\"}", (void *)&mutex, (void *)&rwlock);
    return linger();
}
