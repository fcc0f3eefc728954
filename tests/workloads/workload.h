// What every workload shares. One prints "ready", waits for a line, works, prints one line of
// JSON and then stays until its input closes, so that a test decides when each step happens.
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            abort(); \
        } \
    } while (0)
#define REPEAT(times) for (long repeat_ = 0, times_ = (times); repeat_ < times_; repeat_++)
// Keeps a function's frame on the stack: it is neither inlined nor left by a tail call.
#define FRAME __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#define SAY(...) (printf(__VA_ARGS__), puts(""), fflush(stdout))
#define MODE(name) if (argc > 1 && !strcmp(argv[1], name))

static inline long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static inline void sleep_ms(long ms) { usleep(ms * 1000); }

static inline int thread_id(void) { return syscall(SYS_gettid); }

// False once the input has closed.
static inline int await_line(void) {
    char byte;
    while (read(0, &byte, 1) == 1)
        if (byte == '\n') return 1;
    return 0;
}

static inline void ready(void) {
    SAY("ready");
    await_line();
}

static inline int linger(void) {
    while (await_line()) {}
    return 0;
}

static inline pthread_t spawn(void *(*routine)(void *), void *argument) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, routine, argument));
    return thread;
}
