#define _GNU_SOURCE
#include <pthread.h>

pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
#define LOCK pthread_mutex_lock(&queue_lock)
#define UNLOCK pthread_mutex_unlock(&queue_lock)
#define WAITER_LOCK LOCK
#define WAITER_UNLOCK UNLOCK
#include "contend.h"

int main(void) { return contend(&queue_lock); }
