"""Running a function on real gloo ranks.

Ranks are forked from one server that has imported everything, so a scenario takes about a second.
"""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = 90
FILTERS = []  # pytest's, set by conftest


def _rank_main(function, args, rank, world, folder, filters, backend):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.chdir(folder)
    torch.set_num_threads(1)
    for line in filters:
        action, message = (*line.split(":"), "")[:2]
        warnings.filterwarnings(action, message)
    try:
        timeout = datetime.timedelta(seconds=TIMEOUT)
        dist.init_process_group(backend, f"file://{folder}/store", timeout, world, rank)
        outcome = function(rank, *args)
        dist.barrier()
    except BaseException:
        Path(f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    Path(f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
    os._exit(0)


def on_ranks(world, function, *args, backend="gloo"):
    """Return `function(rank, *args)` of each rank. The ranks share a working directory. A hang fails."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["warm"])
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_rank_main, args=(function, args, rank, world, folder, FILTERS, backend))
            for rank in range(world)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + TIMEOUT
        while None in (codes := [p.exitcode for p in processes]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in processes:
            process.kill()
        errors = [f"rank {path.stem}: {path.read_text()}" for path in sorted(Path(folder).glob("*.error"))]
        assert codes == [0] * world, "\n".join(errors) or f"exit codes {codes}; None is a hang"
        return [pickle.loads(Path(folder, f"{rank}.pickle").read_bytes()) for rank in range(world)]


def error_of(function):
    """Return the message of the ValueError that `function` raises, so that ranks can be compared."""
    try:
        function()
    except ValueError as error:
        return str(error)
    return None
