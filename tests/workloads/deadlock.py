"""Two threads that take two threading.Locks in opposite order."""

import threading

first, second = threading.Lock(), threading.Lock()
both = threading.Barrier(2)


def save() -> None:
    with first:
        both.wait()
        with second:  # save is stuck here
            pass


def load() -> None:
    with second:
        both.wait()
        with first:  # load is stuck here
            pass


threads = [threading.Thread(target=work, name=work.__name__) for work in (save, load)]
print("ready", flush=True)
input()
for thread in threads:
    thread.start()
print("{}", flush=True)
for thread in threads:
    thread.join()
