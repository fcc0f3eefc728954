#include <shared_mutex>

namespace jobs {
std::shared_mutex queue_lock;
}
#define LOCK jobs::queue_lock.lock()
#define UNLOCK jobs::queue_lock.unlock()
#define WAITER_LOCK jobs::queue_lock.lock_shared()
#define WAITER_UNLOCK jobs::queue_lock.unlock_shared()
#include "contend.h"

int main() { return contend(&jobs::queue_lock); }
