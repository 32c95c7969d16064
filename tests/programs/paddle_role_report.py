"""Usage: paddle_role_report.py FOLDER COUNT. Prints, as JSON, what Paddle's role maker makes of this process.

Workers exit 0 once all COUNT processes have left a file in FOLDER; other roles wait to be terminated.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import tempfile
import time

from paddle.distributed.fleet import PaddleCloudRoleMaker

TIMEOUT_S = 180


def describe(maker):
    roles = {
        "server": maker._is_server(),
        "worker": maker._is_worker(),
        "heter_worker": maker._is_heter_worker(),
        "coordinator": maker._is_coordinator(),
    }
    (role,) = [name for name, holds in roles.items() if holds]
    # Asked for what a role or a job does not have, the role maker raises.
    has_stage = role in ("worker", "heter_worker")
    has_heter_workers = maker._heter_worker_num() > 0
    return {
        "role": role,
        "index": maker._role_id(),
        "endpoint": maker._cur_endpoint,
        "worker_num": maker._worker_num(),
        "server_num": maker._server_num(),
        "heter_worker_num": maker._heter_worker_num(),
        "stage_id": maker._get_stage_id() if has_stage else None,
        "stage_num": maker._get_num_stage() if has_stage else None,
        "stage_trainers": maker._get_stage_trainers() if has_stage else None,
        "previous": maker._get_previous_trainers() if has_stage else None,
        "next": maker._get_next_trainers() if has_stage else None,
        "device_type": maker._heter_device_type() if has_stage else None,
        "servers": maker._get_pserver_endpoints() or [],
        "workers": maker._get_trainer_endpoints(),
        "heter_workers": maker._get_heter_worker_endpoints() if has_heter_workers else [],
        "coordinators": maker._get_coordinator_endpoints() or [],
    }


def main():
    folder, count = sys.argv[1], int(sys.argv[2])
    # Paddle's own handler answers SIGTERM with a crash report.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.redirect_stdout(sys.stderr):
        report = describe(PaddleCloudRoleMaker(is_collective=False))
    print(json.dumps(report), flush=True)

    os.makedirs(folder, exist_ok=True)
    # A unique name, so that two processes with one index show in the reports and do not hang the job.
    os.close(tempfile.mkstemp(prefix=f"{report['role']}-{report['index']}-", dir=folder)[0])
    if report["role"] == "server":  # Workers are started only once it listens.
        with socket.create_server(("", int(os.environ["PADDLE_PORT"]))):
            signal.pause()
    while report["role"] != "worker":
        signal.pause()

    deadline = time.monotonic() + TIMEOUT_S
    while len(os.listdir(folder)) < count:
        if time.monotonic() > deadline:
            sys.exit(f"expected {count} processes, but {folder} holds only {sorted(os.listdir(folder))}")
        time.sleep(0.05)


if __name__ == "__main__":
    main()
