"""JAX shows a step the whole batch, so all there is to do is to lay the rows out."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import keras
from multigrad.extend import Replicas, Tensor, Unsupported


class ShardedArrays(Replicas):
    def devices(self) -> list[str]:
        return [f"{device.platform}:{device.id}" for device in jax.devices()]

    def of_model(self, model: keras.Model) -> contextlib.AbstractContextManager[int]:
        if jax.process_count() > 1:
            raise Unsupported.of(
                "replicas", "On JAX, fit_full_batch runs in one process. With several, use `fit`."
            )
        return super().of_model(model)

    def spread(self, function: Callable[[Any], Any], rows: Any) -> Any:
        if (distribution := keras.distribution.distribution()) is None:
            return function(rows)

        mesh = distribution.device_mesh
        replicas = mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)]

        def lay_out(x: Tensor) -> Tensor:
            if x.shape[0] % replicas:
                return x
            layout = distribution.get_data_layout(x.shape).backend_layout
            return jax.lax.with_sharding_constraint(x, layout)

        return function(jax.tree.map(lay_out, rows))
