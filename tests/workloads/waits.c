// Each kind of wait, and each thing that a thread can spend its time on.
#include "workload.h"

#include <errno.h>
#include <linux/futex.h>
#include <semaphore.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER, busy = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
pthread_barrier_t step;
sem_t tokens, turns[2];
int bare_word;
static int pipe_ends[2];

static void *on_condition(void *unused) {
    pthread_mutex_lock(&guard);
    pthread_cond_wait(&changed, &guard);
    return pthread_mutex_unlock(&guard), unused;
}
static void *on_barrier(void *unused) { return pthread_barrier_wait(&step), unused; }
static void *on_semaphore(void *unused) { return sem_wait(&tokens), unused; }
static void *on_futex(void *unused) { return syscall(SYS_futex, &bare_word, FUTEX_WAIT_PRIVATE, 0, NULL), unused; }
static void *on_pipe(void *unused) { return read(pipe_ends[0], &(char){0}, 1), unused; }
static void *on_timer(void *unused) { return sleep_ms(300), unused; }
static void *on_cpu(void *unused) {
    for (long end = now_ns() + 300000000; now_ns() < end;) {}
    return unused;
}
static void *on_timed_lock(void *unused) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec += 100000000) / 1000000000, deadline.tv_nsec %= 1000000000;
    CHECK(pthread_mutex_timedlock(&busy, &deadline) == ETIMEDOUT);
    return unused;
}

static void kinds(void) {
    void *(*routines[])(void *) = {on_condition, on_barrier, on_semaphore, on_futex, on_pipe, on_timed_lock, on_cpu, on_timer};
    pthread_t threads[8];
    pthread_barrier_init(&step, NULL, 2);
    CHECK(!pipe(pipe_ends));
    pthread_mutex_lock(&busy);
    for (int i = 0; i < 8; i++) threads[i] = spawn(routines[i], NULL);
    pthread_join(threads[7], NULL);
    pthread_cond_signal(&changed), pthread_barrier_wait(&step), sem_post(&tokens);
    syscall(SYS_futex, &bare_word, FUTEX_WAKE_PRIVATE, 1), close(pipe_ends[1]);
    for (int i = 0; i < 7; i++) pthread_join(threads[i], NULL);
}

static void *answer(void *unused) {
    for (;;) sem_wait(&turns[1]), sem_post(&turns[0]);
    return unused;
}

// One caller holds the lock often and briefly, and its twin seldom and long.
FRAME static void hold_briefly(void) { pthread_mutex_lock(&guard), sem_post(&tokens), usleep(100), pthread_mutex_unlock(&guard); }
FRAME static void hold_long(void) { pthread_mutex_lock(&guard), sem_post(&tokens), sleep_ms(400), pthread_mutex_unlock(&guard); }
static void *follow(void *unused) {
    for (;;) sem_wait(&tokens), pthread_mutex_lock(&guard), pthread_mutex_unlock(&guard), sem_post(&turns[0]);
    return unused;
}

// A child waits for its parent to connect, and the parent then waits for the child to exit.
static void wakers(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    // With no name, the kernel picks one.
    CHECK(!bind(listener, (void *)&address, sizeof(sa_family_t)) && !listen(listener, 1));
    CHECK(!getsockname(listener, (void *)&address, &size));
    if (!fork()) accept(listener, NULL, NULL), sleep_ms(1000), _exit(0);
    sleep_ms(500);
    CHECK(!connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, size));
    wait(NULL);
}

static void *await_a_line(void *unused) { return await_line(), unused; }

int main(int argc, char **argv) {
    sem_init(&tokens, 0, 0), sem_init(&turns[0], 0, 0), sem_init(&turns[1], 0, 0);
    ready();
    long start = now_ns();
    MODE("kinds") kinds();
    MODE("wakers") wakers();
    MODE("brief_thread") {
        pthread_t brief = spawn(await_a_line, NULL);
        SAY("{}");
        pthread_join(brief, NULL);
        REPEAT(50) pthread_mutex_lock(&guard), pthread_mutex_unlock(&guard);
    }
    MODE("ping_pong") {
        cpu_set_t cpus = {0};
        CPU_SET(0, &cpus);
        sched_setaffinity(0, sizeof cpus, &cpus);
        spawn(answer, NULL);
        REPEAT(atol(argv[2])) sem_post(&turns[1]), sem_wait(&turns[0]);
    }
    MODE("uncontended") REPEAT(atol(argv[2])) pthread_mutex_lock(&guard), pthread_mutex_unlock(&guard);
    MODE("many_locks") {
        pthread_mutex_t *locks = calloc(atol(argv[2]), sizeof *locks);
        REPEAT(atol(argv[2])) pthread_mutex_lock(&locks[repeat_]), pthread_mutex_unlock(&locks[repeat_]);
    }
    MODE("getppid") REPEAT(atol(argv[2])) getppid();
    MODE("rare") {
        spawn(follow, NULL);
        REPEAT(300) (repeat_ == 150 ? hold_long : hold_briefly)(), sem_wait(&turns[0]);
    }
    MODE("holds") REPEAT(4) {
        struct timespec deadline;
        pthread_mutex_lock(&guard);
        sleep_ms(20);
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec += (deadline.tv_nsec += 100000000) / 1000000000, deadline.tv_nsec %= 1000000000;
        long before = now_ns();
        pthread_cond_timedwait(&changed, &guard, &deadline);
        start += now_ns() - before;
        sleep_ms(20);
        pthread_mutex_unlock(&guard);
    }
    SAY("{\"elapsed_ns\": %ld}", now_ns() - start);
    return linger();
}
