"""A pool of real ranks over gloo on loopback. Starting one takes seconds, so tests share it."""

import concurrent.futures
import datetime
import multiprocessing
import os

import torch

# Importing these takes longer than all the training, so ranks are forked from a process that has.
_PRELOADED = [
    *("nybble.models", "nybble.optim", "peft", "transformers.models.llama.modeling_llama"),
    *("torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"),
]


def _join(store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", datetime.timedelta(seconds=120), size, rank
    )


class Ranks:
    def __init__(self, size, store):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._workers = [
            concurrent.futures.ProcessPoolExecutor(1, context, _join, (store, rank, size))
            for rank in range(size)
        ]

    def run(self, function, *args, **kwargs):
        """Call `function` on every rank, and return the results by rank."""
        futures = [worker.submit(function, *args, **kwargs) for worker in self._workers]
        for future in concurrent.futures.as_completed(futures):
            future.result()  # the first error is the cause; the other ranks only time out
        return [future.result() for future in futures]

    def close(self):
        for worker in self._workers:
            worker.shutdown(cancel_futures=True)
