"""Train with paddle.DataParallel, and compare with one process that sees all the data."""

import copy
import sys

import numpy as np
import paddle
import paddle.distributed as dist

STEPS = 20
SAMPLES_PER_RANK = 8
FEATURES = 4
TOLERANCE = 1e-9


def train(model, inputs, targets):
    inputs, targets = paddle.to_tensor(inputs), paddle.to_tensor(targets)
    optimizer = paddle.optimizer.SGD(learning_rate=0.1, parameters=model.parameters())
    for _ in range(STEPS):
        optimizer.clear_grad()
        loss = paddle.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    return np.concatenate([weight.numpy().ravel() for weight in model.parameters()]), float(loss)


def main():
    dist.init_parallel_env()
    rank, world_size = dist.get_rank(), dist.get_world_size()

    paddle.set_default_dtype("float64")
    paddle.seed(0)
    inputs = np.random.default_rng(0).normal(size=(world_size * SAMPLES_PER_RANK, FEATURES))
    targets = np.sin(inputs.sum(axis=1, keepdims=True))
    model = paddle.nn.Sequential(paddle.nn.Linear(FEATURES, 8), paddle.nn.Tanh(), paddle.nn.Linear(8, 1))

    # Gradients averaged over equal shards are the gradient of the whole batch.
    expected, loss = train(copy.deepcopy(model), inputs, targets)
    shard = slice(rank, None, world_size)
    weights, _ = train(paddle.DataParallel(model), inputs[shard], targets[shard])
    if world_size > 1:  # Alone, Paddle makes no process group.
        dist.barrier()

    me = f"rank {rank} of {world_size}"
    error = np.abs(weights - expected).max()
    if not error < TOLERANCE:
        sys.exit(f"{me}: WRONG: weights are {error:.1e} away from single-process training")
    print(f"{me}: ok, on {paddle.get_device()}, loss {loss:.4f}, {error:.1e} from single-process training")


if __name__ == "__main__":
    main()
