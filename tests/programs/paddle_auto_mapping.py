"""Lets Paddle map two ranks in the first phase. The second needs GPUs, so it only prints its variables."""

import json
import os

if os.environ["PADDLE_NEED_RANK_MAPPING"] == "False":
    with open(os.environ["PADDLE_CLUSTER_TOPO_PATH"]) as file:
        print(json.dumps({"env": dict(os.environ), "topology": json.load(file)}))
else:
    os.environ.update(FLAGS_enable_pir_api="0")
    import paddle
    from paddle.distributed import fleet
    from paddle.distributed.fleet import auto

    paddle.enable_static()
    batch = paddle.static.data("batch", [4, 8])
    auto.shard_tensor(batch, auto.ProcessMesh([0, 1], dim_names=["data"]), ["data", None])
    loss = paddle.mean(paddle.nn.Linear(8, 1)(batch))
    strategy = fleet.DistributedStrategy()
    strategy.semi_auto = True
    fleet.init(is_collective=True, strategy=strategy)
    fleet.distributed_optimizer(paddle.optimizer.Adam(0.1)).minimize(loss)
    raise SystemExit("Paddle did not end the first phase")
