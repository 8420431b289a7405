"""Replaying a function of one tensor, and its gradient, as CUDA graphs.

A transformer pass is hundreds of short kernels, and launching them takes longer than running
them. A graph launches them all at once.
"""

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CALLS_BEFORE_CAPTURE = 2  # capturing costs more than it saves for a shape that is used rarely
_MAX_GRAPH_COUNT = 4  # each graph retains the memory of one pass
_BATCH_SIZE_MULTIPLE = 8  # larger batches are padded, so that similar sizes use one graph

type _GraphKey = tuple[torch.Size, bool]  # the input's shape, and whether it requires a gradient


class _CapturedGraph:
    """The forward graph, and optionally the backward graph, of `function` for one input shape."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], example_input: Tensor, requires_grad: bool
    ) -> None:
        self.input = example_input.detach().clone().requires_grad_(requires_grad)
        # A weak reference to the autograd context that still needs the saved activations.
        self.get_active_context: Callable[[], Any] = lambda: None
        self.forward_graph = torch.cuda.CUDAGraph()
        self.backward_graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # warm-up: lazy initialization cannot be captured
            output = function(self.input)
            if requires_grad:
                torch.autograd.grad(output, self.input, torch.ones_like(output))
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(self.forward_graph, stream=stream):
            output = function(self.input)
        if requires_grad:
            self.output_gradient = torch.zeros_like(output)
            pool = self.forward_graph.pool()
            with torch.cuda.graph(self.backward_graph, pool=pool, stream=stream):
                # With `retain_graph`, one replay does not overwrite the activations of the next.
                (self.input_gradient,) = torch.autograd.grad(
                    output, self.input, self.output_gradient, retain_graph=True
                )
        self.output = output

    def replay_forward(self, x: Tensor) -> Tensor:
        """Return a detached copy of the function's output for `x`."""
        self.input.data.copy_(x.detach())
        self.forward_graph.replay()
        return self.output.detach().clone()


class _GraphReplayFunction(torch.autograd.Function):
    """Connects the replays of a `_CapturedGraph` to autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, graph: _CapturedGraph) -> Tensor:
        ctx.graph = graph
        graph.get_active_context = weakref.ref(ctx)
        return graph.replay_forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.graph.output_gradient.copy_(gradient)
        ctx.graph.backward_graph.replay()
        return ctx.graph.input_gradient.clone(), None


class CudaGraphFunction:
    """Wraps `function`, replaying it as a CUDA graph for input shapes that recur.

    `function` must treat the rows of its input independently, because batches are padded.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function
        self._call_counts: Counter[_GraphKey] = Counter()
        self._graphs: OrderedDict[_GraphKey, _CapturedGraph] = OrderedDict()  # an LRU cache

    def __call__(self, x: Tensor) -> Tensor:
        """Return `function(x)`, differentiable with respect to the CUDA tensor `x`."""
        row_count = len(x)
        if row_count > _BATCH_SIZE_MULTIPLE and row_count % _BATCH_SIZE_MULTIPLE:
            x = F.pad(x, (0, 0) * (x.ndim - 1) + (0, -row_count % _BATCH_SIZE_MULTIPLE))
        requires_grad = torch.is_grad_enabled() and x.requires_grad
        key = (x.shape, requires_grad)
        self._call_counts[key] += 1
        with torch.cuda.device(x.device):
            if self._call_counts[key] > _CALLS_BEFORE_CAPTURE and key not in self._graphs:
                if len(self._graphs) == _MAX_GRAPH_COUNT:
                    evicted_key = self._graphs.popitem(last=False)[0]
                    del self._call_counts[evicted_key]
                with torch.inference_mode(False), torch.set_grad_enabled(requires_grad):
                    self._graphs[key] = _CapturedGraph(self._function, x, requires_grad)
            graph = self._graphs.get(key)
            if graph is None or graph.get_active_context() is not None:
                return self._function(x)[:row_count]
            self._graphs.move_to_end(key)
            if requires_grad:
                return _GraphReplayFunction.apply(x, graph)[:row_count]
            return graph.replay_forward(x)[:row_count]
