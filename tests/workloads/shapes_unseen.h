// Shapes that were written once the replay's rules and bounds were fixed. One that leads to a
// change in either belongs with the others.
#include <sys/wait.h>

// jobs: a parent plans (a), then forks three children (b), more than there are cores, and reaps them.
static void *jobs(void *unused) {
    for (;; progress_point()) {
        work_a(4000);
        for (int i = 0; i < 3; i++) {
            long units = about(5000);
            if (!fork()) work_b(units), _exit(0);
        }
        while (wait(NULL) > 0) {}
    }
    return unused;
}

// ring: a producer (a) and a consumer (b) spin at the two ends of a ring of eight slots.
static atomic_long head, tail;
__attribute__((noipa)) static void spin_until(atomic_long *counter, long least) {
    while (*counter < least) __builtin_ia32_pause();
}
static void *ring_producer(void *unused) {
    for (;; head++) { work_a(about(2600)); spin_until(&tail, head - 7); }
    return unused;
}
static void *ring(void *unused) {
    for (spawn(ring_producer);; tail++) { spin_until(&head, tail + 1); work_b(about(1700)); progress_point(); }
    return unused;
}

// checkpoint: every fourth step (a) is handed to a thread that packs (b) and writes it, one at a time.
static void *packer(void *unused) {
    for (;; sem_post(&room[0])) { sem_wait(&full[0]); work_b(about(8000)); usleep(3000); }
    return unused;
}
static void *checkpoint(void *unused) {
    sem_init(&room[0], 0, 1);
    for (spawn(packer);; put_item(0))
        for (int i = 0; i < 4; i++) work_a(about(2200)), progress_point();
    return unused;
}

// solver: four threads, more than there are cores, meet twice a step: after a, and after b.
static void *solver_member(void *unused) {
    for (;;) {
        work_a(about(2000));
        pthread_barrier_wait(&step);
        work_b(about(1200));
        if (pthread_barrier_wait(&step) == PTHREAD_BARRIER_SERIAL_THREAD) progress_point();
    }
    return unused;
}
static void *solver(void *unused) {
    pthread_barrier_init(&step, NULL, 4);
    for (int i = 1; i < 4; i++) spawn(solver_member);
    return solver_member(unused);
}

// accounts: two threads check a payment (b) and book it (a) under a mutex that is often free.
static void *teller(void *unused) {
    for (;; progress_point()) {
        work_b(about(1400));
        pthread_mutex_lock(&guard);
        work_a(about(600));
        pthread_mutex_unlock(&guard);
    }
    return unused;
}
static void *accounts(void *unused) { spawn(teller); return teller(unused); }
