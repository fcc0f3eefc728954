#include <mutex>

namespace jobs {
std::mutex queue_lock;
}
#define LOCK jobs::queue_lock.lock()
#define UNLOCK jobs::queue_lock.unlock()
#define WAITER_LOCK LOCK
#define WAITER_UNLOCK UNLOCK
#include "contend.h"

int main() { return contend(&jobs::queue_lock); }
