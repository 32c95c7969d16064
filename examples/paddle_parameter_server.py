"""Fit a table of numbers that lives on Paddle parameter servers, in async, geo or sync mode.

Each worker trains only its own rows, yet must end up with the whole table that a single process
computes. So the check fails unless all workers share the same servers. Needs paddlepaddle 2.6.
"""

import argparse
import faulthandler
import os
import sys
import time

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.communicator import Communicator
from paddle.distributed.ps.utils.public import get_the_one_recv_context

ROWS = 1000  # One per shard of Paddle's sparse table, so that every server holds some.
ALL_IDS = np.arange(ROWS)
TARGETS = np.random.default_rng(0).uniform(1, 2, ROWS).astype("float32")
LEARNING_RATE = 0.5
STEPS = 5
TOLERANCE = 1e-4


class Model:
    def __init__(self, mode):
        ids = paddle.static.data("ids", [-1, 1], "int64")
        targets = paddle.static.data("targets", [-1, 1], "float32")
        weights = paddle.static.data("weights", [-1, 1], "float32")
        table = paddle.ParamAttr("table", paddle.nn.initializer.Constant(0))
        # Paddle's sync mode holds back only the updates of dense parameters.
        rows = paddle.static.nn.embedding(ids, [ROWS, 1], is_sparse=mode != "sync", param_attr=table)
        self.rows = rows.reshape([-1, 1])
        self.loss = paddle.sum(weights * paddle.square(self.rows - targets)) / 2
        fleet.distributed_optimizer(paddle.optimizer.SGD(LEARNING_RATE), strategy(mode)).minimize(self.loss)
        self.executor = paddle.static.Executor(paddle.CPUPlace())

    def step(self, ids, weight=1.0):
        """Returns the rows as they were before the step."""
        feed = {"ids": ids, "targets": TARGETS[ids], "weights": np.full(len(ids), weight, "float32")}
        feed = {name: values.reshape(-1, 1) for name, values in feed.items()}
        return self.executor.run(self.loss.block.program, feed, [self.rows])[0].ravel()

    def local_table(self):
        return np.array(paddle.static.global_scope().find_var("table").get_tensor()).ravel()


def strategy(mode):
    result = fleet.DistributedStrategy()
    result.a_sync = mode != "sync"
    if mode == "geo":
        result.a_sync_configs = {"k_steps": 1}
    if mode == "async":  # Left alone, servers update sparse rows with Adam from random values.
        rule = "table_parameters.table.accessor.embed_sgd_param"
        settings = {
            f"{rule}.name": "SparseNaiveSGDRule",
            f"{rule}.naive.learning_rate": LEARNING_RATE,
            f"{rule}.naive.initial_range": 0.0,
        }
        result.sparse_table_configs = {"table": settings}
    return result


def single_process(steps, learning_rate=LEARNING_RATE):
    table = np.zeros(ROWS)
    for _ in range(steps):
        table -= learning_rate * (table - TARGETS)
    return table


def me():
    return f"rank {fleet.worker_index()} of {fleet.worker_num()}"


def expect(read_rows, expected, timeout):
    deadline = time.monotonic() + timeout
    while wrong := np.count_nonzero(~(np.abs(read_rows() - expected) < TOLERANCE)):
        if time.monotonic() >= deadline:
            print(f"{me()}: WRONG: {wrong} of {len(expected)} rows are off", file=sys.stderr, flush=True)
            os._exit(1)  # Paddle's running threads would turn an ordinary exit into a crash.
        time.sleep(0.005)


def train_async(model, own_ids, timeout):
    for step in range(1, STEPS + 1):
        # Paddle multiplies sparse gradients by the batch size.
        model.step(own_ids, weight=1 / len(own_ids))
        # Let the update reach the servers: a gradient of stale rows would change the result.
        expect(lambda: model.step(own_ids, weight=0), single_process(step)[own_ids], timeout)
    expect(lambda: model.step(ALL_IDS, weight=0), single_process(STEPS), timeout)
    return "the servers hold every worker's updates"


def train_geo(model, own_ids, timeout):
    # An exchange sends 1/workers of the change not yet sent, so more workers need more steps.
    steps = 20 * (fleet.worker_num() + 1)
    for _ in range(steps):
        model.step(own_ids)
    expect(model.local_table, single_process(steps), timeout)
    return "the local table received every worker's updates"


def create_communicator(runtime, dense_tables):
    """Paddle 2.6 makes none in sync mode, and its barriers crash without one."""
    config = runtime.context["trainer"]
    settings = {
        "pserver_endpoints": fleet.server_endpoints(),
        "trainers": fleet.worker_num(),
        "trainer_id": fleet.worker_index(),
        "need_global_step": 0,
        "barrier_table_id": runtime.ps_desc_builder.barrier_table_id,
    }
    description = runtime.ps_desc_builder.build_worker_desc()
    communicator = Communicator(config.mode, settings, config.get_communicator_flags())
    communicator.init_with_ctx(runtime._send_ctx, dense_tables, description, runtime.string_hosts)


def train_sync(model, own_ids, timeout):
    runtime, rank, workers = fleet.fleet._runtime_handle, fleet.worker_index(), fleet.worker_num()
    dense_tables = get_the_one_recv_context(runtime.context)
    # The servers' barrier deadlocks if one worker enters it again before another has left. A started
    # communicator does just that, so it stays idle, and workers report here that they have left.
    create_communicator(runtime, dense_tables)
    host, port = fleet.worker_endpoints()[0].split(":")
    store = paddle.base.core.TCPStore(host, int(port), rank == 0, workers)

    for step in range(1, STEPS + 1):
        store.set(f"{rank} is ready for {step}", "yes")
        model.step(own_ids)
        for _ in range(3):  # A flush gives the sending thread only 0.1 s to start.
            runtime._worker.client_flush()
        for other in range(workers):
            store.wait(f"{other} is ready for {step}")
        runtime._worker.barrier(0)  # When the last worker arrives, the servers apply the average.
        runtime._pull_all_dense(runtime.scopes, runtime._send_ctx, dense_tables)
        expect(model.local_table, single_process(step, LEARNING_RATE / workers), timeout=0)
    return f"all workers were in lock step for {STEPS} steps"


def main():
    trainers = {"async": train_async, "geo": train_geo, "sync": train_sync}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=trainers, default="async")
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for an update")
    args = parser.parse_args()

    paddle.enable_static()
    fleet.init()
    model = Model(args.mode)
    if fleet.is_server():
        fleet.init_server()
        fleet.run_server()  # Serves until the launcher stops it.
        return

    # Paddle's barriers have no deadline, and never open if a worker is on other servers.
    faulthandler.dump_traceback_later(2 * args.timeout, exit=True)
    model.executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    own_ids = ALL_IDS[fleet.worker_index() :: fleet.worker_num()]
    finding = trainers[args.mode](model, own_ids, args.timeout)
    fleet.stop_worker()
    print(f"{me()}: ok, {args.mode} with {fleet.server_num()} servers: {finding}")


if __name__ == "__main__":
    main()
