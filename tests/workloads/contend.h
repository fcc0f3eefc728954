// One thread holds a lock in hold_lock while another waits in wait_for_lock and times itself.
// Define LOCK, WAITER_LOCK and their UNLOCKs first.
#pragma once
#include "workload.h"

#include <semaphore.h>

enum { ROUNDS = 10, HOLD_MS = 30 };
static sem_t held, taken;
static long waited_ns;
static int holder_tid;

FRAME static void hold_lock(void) {
    LOCK;
    sem_post(&held);
    sleep_ms(HOLD_MS);
    UNLOCK;
}

FRAME static void wait_for_lock(void) {
    long start = now_ns();
    WAITER_LOCK;
    waited_ns += now_ns() - start;
    WAITER_UNLOCK;
}

static void *holder(void *unused) {
    holder_tid = thread_id();
    REPEAT(ROUNDS) hold_lock(), sem_wait(&taken);
    return unused;
}

static int contend(void *lock) {
    sem_init(&held, 0, 0), sem_init(&taken, 0, 0);
    ready();
    pthread_t thread = spawn(holder, NULL);
    REPEAT(ROUNDS) sem_wait(&held), wait_for_lock(), sem_post(&taken);
    pthread_join(thread, NULL);
    SAY("{\"waited_ns\": %ld, \"holder\": %d, \"address\": \"%p\"}", waited_ns, holder_tid, lock);
    return linger();
}
