#define _GNU_SOURCE
#include <omp.h>

omp_lock_t queue_lock;
#define LOCK omp_set_lock(&queue_lock)
#define UNLOCK omp_unset_lock(&queue_lock)
#define WAITER_LOCK LOCK
#define WAITER_UNLOCK UNLOCK
#include "contend.h"

int main(void) {
    omp_init_lock(&queue_lock);
    return contend(&queue_lock);
}
