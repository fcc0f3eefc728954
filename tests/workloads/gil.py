"""A thread that hogs the GIL beside one that needs it often."""

import sys
import threading
import time


def tokenize_in_python(until: float) -> None:
    while time.monotonic() < until:
        sum(index * index for index in range(1000))


print("ready", flush=True)
input()
end = time.monotonic() + 1.5
hog = threading.Thread(target=tokenize_in_python, args=(end,), name="hog")
hog.start()
while time.monotonic() < end:
    time.sleep(0.0005)
hog.join()
print("{}", flush=True)
sys.stdin.read()
