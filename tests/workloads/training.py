"""Python jobs to trace: training.py threads | train | hogged"""

import sys
import threading
import time


def tokenize(rounds: int) -> None:
    for _ in range(rounds):
        sum(index * index for index in range(10_000))


def log_metrics() -> None:
    while True:
        tokenize(100)


def train(steps: int) -> None:
    import torch

    torch.set_num_threads(1)
    rows = torch.utils.data.TensorDataset(torch.randn(4096, 256), torch.randn(4096, 256))
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(rows, 64, num_workers=2, persistent_workers=True)
    start, done = time.monotonic(), 0
    while done < steps:
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            done += 1
            if done == 1 and sys.argv[1] == "hogged":
                threading.Thread(target=log_metrics, name="metrics", daemon=True).start()
                print("ready", flush=True)
    print(f"{done / (time.monotonic() - start):.1f} steps/s")


if sys.argv[1] == "threads":
    for _ in range(4):
        threading.Thread(target=tokenize, args=(2500,)).start()
else:
    train(256)
