"""Train a table through a pipeline of Paddle heter workers, all on CPUs. Needs paddlepaddle 2.6.

Workers look rows up; each heter stage multiplies them by its number; the last computes the loss.
So the servers' table is right only if every batch went through every stage and back.
Paddle's heter mode does not run as shipped: the commented patches below work round its faults.
"""

import math
import os
import sys
import tempfile
import time

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.passes import ps_trainer_pass as passes

ROWS = 16
SLOPES = np.arange(1, ROWS + 1) / ROWS
LEARNING_RATE = 0.01
TOLERANCE = 1e-5
TIMEOUT_S = 60


def build_model(stage_num):
    with paddle.static.device_guard("cpu"):
        ids = paddle.static.data("ids", [-1, 1], "int64")
        slopes = paddle.static.data("slopes", [-1, 1], "float32")
        rows = paddle.static.nn.embedding(ids, [ROWS, 1], is_sparse=True, param_attr="table")
        values = paddle.sum(rows, axis=1) * slopes
    for stage in range(2, stage_num + 1):
        # A change of guard starts a stage. The device that runs it is the launcher's choice.
        with paddle.static.device_guard("cpu" if stage % 2 else "gpu"):
            values = values * paddle.full([1], stage, "float32")
            if stage == stage_num:
                loss = paddle.mean(values)
    return [ids, slopes], rows, loss


def strategy():
    result = fleet.DistributedStrategy()
    result.a_sync = True
    rule = "table_parameters.table.accessor.embed_sgd_param"
    settings = {
        f"{rule}.name": "SparseNaiveSGDRule",
        f"{rule}.naive.learning_rate": LEARNING_RATE,
        f"{rule}.naive.initial_range": 0.0,
    }
    result.sparse_table_configs = {"table": settings}
    return result


def push_sparse_gradients():
    """In heter mode Paddle 2.6 looks for them under the wrong name, and so never trains the table."""
    find = passes.DistributedOpsPass._get_pull_sparse_ops
    passes.DistributedOpsPass._get_pull_sparse_ops = lambda self, program, attrs: find(
        self, program, {**attrs, "is_heter_ps_mode": False}
    )


def minimize_and_split(loss, role):
    """Returns the whole program and this stage's part, which Paddle 2.6 builds and then drops."""
    if role._is_worker():
        splitter, method, whole_at, part_at = passes.SplitTrainerOpsPass, "_create_trainer_program", 1, 0
    else:
        splitter, method, whole_at, part_at = passes.SplitHeterWorkerOpsPass, "_create_heter_program", 0, 2
    split, arguments = getattr(splitter, method), []

    def split_and_keep(self, *args):
        split(self, *args)
        arguments.extend(args)

    setattr(splitter, method, split_and_keep)
    fleet.distributed_optimizer(paddle.optimizer.SGD(LEARNING_RATE), strategy()).minimize(loss)
    whole, part = arguments[whole_at], arguments[part_at]
    for op in part.blocks[-1].ops:
        if op.type == "distributed_push_sparse":
            op._set_attr("slots", [0])  # Lost in the split.
    part._heter_pipeline_opt = {
        "trainer": "HeterPipelineTrainer",
        "device_worker": "HeterSection",
        "section_program": part,
        "trainers": role._get_stage_trainers(),
        "trainer_id": role._role_id(),
        "pipeline_stage": role._get_stage_id() - 1,
        "num_pipeline_stages": role._get_num_stage(),
        "num_microbatches": 1,
        "heter_place": "cpu",
    }
    return whole, part


def train(executor, program, inputs):
    with tempfile.NamedTemporaryFile("w") as samples:
        for row in range(fleet.worker_index(), ROWS, fleet.worker_num()):
            print(1, row, 1, SLOPES[row], file=samples, flush=True)
        dataset = paddle.distributed.QueueDataset()
        dataset.init(batch_size=1, thread_num=1, use_var=inputs, pipe_command="cat")
        dataset.set_filelist([samples.name])
        executor.train_from_dataset(program, dataset)


def me():
    return f"rank {fleet.worker_index()} of {fleet.worker_num()}"


def check_table(executor, program, rows, stage_num):
    expected = -LEARNING_RATE * SLOPES * math.factorial(stage_num)
    # With zero slopes a step reads the table and leaves it as it is.
    feed = {"ids": np.arange(ROWS).reshape(-1, 1), "slopes": np.zeros((ROWS, 1), "float32")}
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        table = executor.run(program, feed, [rows.name])[0].ravel()
        if np.allclose(table, expected, rtol=0, atol=TOLERANCE):
            return
        if time.monotonic() > deadline:
            print(f"{me()}: WRONG: got {table}, expected {expected}", file=sys.stderr, flush=True)
            os._exit(1)  # Paddle's running threads would turn an ordinary exit into a crash.
        time.sleep(0.01)


def main():
    paddle.enable_static()
    if os.environ.get("PADDLE_WITH_GLOO", "0") != "0":
        sys.exit("Paddle's heter workers crash with gloo: start this job with PADDLE_WITH_GLOO=0")
    role = fleet.PaddleCloudRoleMaker()
    fleet.init(role)
    if not role._heter_worker_num():
        sys.exit("this job needs at least one stage of heter workers")
    # Servers are not told the number of stages, and their table does not depend on it.
    stage_num = max(role._get_num_stage(), 2)
    inputs, rows, loss = build_model(stage_num)
    if fleet.is_server():
        fleet.distributed_optimizer(paddle.optimizer.SGD(LEARNING_RATE), strategy()).minimize(loss)
        fleet.init_server()
        fleet.run_server()  # Serves until the launcher stops it.
        return

    push_sparse_gradients()
    whole, part = minimize_and_split(loss, role)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    fleet.init_worker()
    if not fleet.is_worker():
        # Paddle gives the stage an empty dataset, but cannot make one without an input.
        part.global_block().create_var(name="unused", shape=[-1, 1], dtype="float32", is_data=True)
        executor.train_from_dataset(part)  # Works until the launcher stops it.
        return

    train(executor, part, inputs)
    check_table(executor, whole, rows, stage_num)
    executor.close()
    fleet.stop_worker()
    print(f"{me()}: ok, gradients crossed {stage_num} stages")


if __name__ == "__main__":
    main()
