"""Recording a step as a CUDA graph."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nybble.models.hub.sources import first_line


def replayable(
    step: Callable[[], Tensor], device: torch.device, on_notice: Callable[[str], None]
) -> Callable[[], Tensor] | None:
    """Return what replays `step`, which must be harmless to repeat; or say why not."""
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            step()  # compiles kernels and uploads tables
            with _refusing_to_wait():  # a capture that fails is hard to recover from
                step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = step()
    except RuntimeError as error:
        on_notice(f"decoding without a CUDA graph: {first_line(error)}")
        return None
    finally:
        stream.synchronize()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)
