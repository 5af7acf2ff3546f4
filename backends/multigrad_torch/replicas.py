"""Replicas under `DistributedDataParallel`: one process each, with variables of its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch
from multigrad.extend import Replicas, Tensor, Unsupported, mode, noting, running_loops
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import TorchVersion

has_group = distributed.is_initialized if distributed.is_available() else lambda: False
_FIT_USES_DDP = TorchVersion(keras.version()) >= "3.16"
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ProcessReplicas(Replicas):
    def devices(self) -> list[str]:
        kind = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if kind else 0
        return ["cpu", *(f"{kind}:{index}" for index in range(count))]

    def in_training(self) -> int:
        """How many processes Keras would train a model on. It uses DDP whenever it can."""
        if not has_group():
            return 1
        count = (
            1 if _are_together() is False or is_model_parallel() else distributed.get_world_size()
        )
        if count > 1 and not _FIT_USES_DDP and _model_in_trainer() is not None:
            raise Unsupported.of(
                "version",
                "On torch, `fit`, `evaluate` and `predict` in several processes need Keras 3.16 or "
                "later. This Keras would leave each process on its own.",
            )
        return count

    def averaged_over(self) -> int:
        """Over how many processes DDP will average the gradient of the code that is running."""
        if not has_group():
            return 1
        return self.in_training() if _in_ddp_forward() or _model_in_trainer() is not None else 1

    def splits_batch(self) -> bool:
        return super().splits_batch() or self.averaged_over() > 1

    def position(self) -> tuple[int, int]:
        is_joint = has_group() and (_are_together() or _in_ddp_forward())
        if is_joint and (count := self.in_training()) > 1:
            return distributed.get_rank(), count
        return 0, 1

    def sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [_Sum.apply(x) for x in tensors] if self.position()[1] > 1 else list(tensors)

    def require_same(self, tensors: Sequence[Tensor], message: str) -> None:
        if tensors and self.position()[1] > 1:
            _compare_checksums(tensors, message)

    def update(self, apply: Callable[..., None], gradients: Sequence[Any], loss: Any) -> None:
        if is_model_parallel():
            raise Unsupported.of(
                "replicas",
                "On torch, a flat optimizer can't join weights that `ModelParallel` has sharded. "
                "Use `DataParallel`.",
            )
        if self.in_training() == 1:
            return apply(gradients, loss)
        return self._update_together(apply, gradients, loss)

    @torch.compiler.disable
    def _update_together(self, apply: Callable[..., None], gradients: Any, loss: Any) -> None:
        losses = keras.tree.flatten(getattr(_model_in_trainer(), "loss", None))
        if any(getattr(each, "reduction", None) == "sum" for each in losses):
            raise Unsupported.of(
                "replicas",
                "DDP averages the processes' gradients, which is wrong for a loss with "
                "`reduction='sum'`. Use a mean, or `multigrad.fit_full_batch`.",
            )
        with noting(together=True):  # DDP has averaged the gradients, but not the loss.
            apply(gradients, None if loss is None else _Sum.apply(loss) / self.in_training())

    @contextlib.contextmanager
    def of_model(self, model: keras.Model) -> Iterator[int]:
        with noting(together=True):
            yield self.in_training()

    def start_equal(self, model: keras.Model) -> None:
        if self.in_training() > 1:
            for variable in model.variables:
                distributed.broadcast(variable.value.detach(), 0)

    def alone(self) -> contextlib.AbstractContextManager[Any]:
        return noting(together=False)


def _are_together() -> bool | None:
    """Whether the processes work together. Unless a block says, they do only inside DDP's forward."""
    return mode().notes.get("together")


def _model_in_trainer() -> keras.Model | None:
    """Returns the model whose trainer is running. A loss is computed outside DDP's forward."""
    return next((loop.model for loop in running_loops(methods=None)), None)


def _in_ddp_forward() -> bool:
    """Whether DDP is calling the model. A direct call may be made by one process alone."""
    return DistributedDataParallel._active_ddp_module is not None


def is_model_parallel() -> bool:
    return isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel)


@torch.compiler.disable
def _compare_checksums(tensors: Sequence[Tensor], message: str) -> None:
    words = [x.detach().reshape(-1).view(_WORDS[x.element_size()]) for x in tensors]
    own = torch.stack([each.sum(dtype=torch.int64) for each in words])
    extremes = torch.cat([own, ~own])  # The largest complement is that of the smallest.
    distributed.all_reduce(extremes, distributed.ReduceOp.MAX)
    if not torch.equal(extremes[: len(own)], ~extremes[len(own) :]):
        raise RuntimeError(message)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        distributed.all_reduce(total := x.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return _Sum.apply(cotangent)


replicas = ProcessReplicas()
