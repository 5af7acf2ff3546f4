"""Names each private part that a new Keras or engine has moved. Most would otherwise fail silently.

The code says what each one is for, where it uses it.
"""

import pkgutil

import keras
import numpy as np
import pytest
from keras import ops
from multigrad.base import frames, keras_internals
from multigrad.engine.plugin import plugin
from multigrad.transforms import places
from multigrad.variables.scope import Scope
from multigrad.views import changes
from support import BACKEND, HAS_REMAT, IS_STATELESS, KERAS, native_grad

X = np.ones((1, 1), "float32")
OPTIMIZER_HOOKS = ["_apply_weight_decay", "_backend_update_step"]
if BACKEND == "tensorflow":  # The only backend on which its replacement matters.
    OPTIMIZER_HOOKS.append("_backend_increment_gradient_accumulators")
NAMES = {
    "keras": [
        "keras.src.saving.saving_lib:_walk_saveable",
        "keras:Layer._flatten_layers",
        "keras:Layer._get_own_losses",
        "keras:Layer._maybe_build",
        "keras:Layer._post_build",
        "keras:Layer.get_config._is_default",
        "keras:layers.GRUCell._create_dropout_mask",
        "keras:Model._compute_loss",
        "keras:Model._get_metrics_result_or_logs",
        "keras:callbacks.SwapEMAWeights._finalize_ema_values",
        "keras:callbacks.SwapEMAWeights._swap_variables",
        "keras:optimizers.LossScaleOptimizer._stateful_handle_non_finite_grads",
        "keras:optimizers.Optimizer._var_key",
        "keras:optimizers.Optimizer._use_weight_decay",
    ],
    "jax": [
        "keras.src.backend.jax.trainer:jit",
        "jax._src.callback:_callback_op_sharding",
        "jax._src.core:EvalTrace",
        "jax._src.dispatch:runtime_tokens.current_tokens",
        "jax._src.dispatch:runtime_tokens.output_runtime_tokens",
        "jax._src.interpreters.batching:BatchTracer.val",
        "jax._src.export.shape_poly:shape_assertion",
        "jax._src.interpreters.ad:LinearizeTracer.primal",
        "jax._src.interpreters.ad:LinearizeTracer.tangent",
        "jax._src.interpreters.ad:JVPTracer.primal",
        "jax._src.interpreters.ad:JVPTracer.tangent",
        "jax._src.interpreters.partial_eval:DynamicJaxprTracer._trace",
        "jax._src.interpreters.partial_eval:DynamicJaxprTrace.frame",
    ],
    "tensorflow": [
        "tensorflow.python.eager.record:should_record_backprop",
        "tensorflow.python.eager.record:stop_recording",
        "tensorflow.python.eager.record:could_possibly_record",
        "tensorflow.python.eager.record:record_operation",
        "tensorflow.python.eager.context:anonymous_name",
        "tensorflow.python.pywrap_tfe:TFE_Py_TapeSetRestartOnThread",
        "tensorflow.python.framework.op_def_registry:get",
        "tensorflow.python.ops.handle_data_util:copy_handle_data",
        "tensorflow.python.ops.parallel_for.control_flow_ops:_pfor_impl",
        "tensorflow.python.ops.control_flow_util_v2:get_func_graph",
        "tensorflow.python.saved_model.save_context:in_save_context",
        "tensorflow:__internal__.get_enclosing_xla_context",
        "tensorflow:Graph._distribution_strategy_stack",
        "tensorflow.python.distribute.distribute_lib:_push_per_thread_mode",
        "tensorflow.python.distribute.distribute_lib:_pop_per_thread_mode",
        "tensorflow.python.distribute.distribute_lib:_get_default_replica_mode",
        "tensorflow.python.framework.func_graph:FuncGraph.mark_as_unsaveable",
    ],
    "torch": [
        "torch:_C._are_functorch_transforms_active",
        "torch:_C._autograd._top_saved_tensors_default_hooks",
        "torch:_foreach_copy_",
        "torch:_C._set_sdp_use_overrideable",
        "torch.autograd.graph:_engine_run_backward",
        "torch:compiler._is_exporting_flag",
        "torch:_C._current_graph_task_id",
        "torch:_C.DisableTorchFunctionSubclass",
        "torch._dynamo:config.nontraceable_tensor_subclasses",
        "multigrad.base.keras_internals:BACKEND_OPS.core.get_device",
        "multigrad.base.keras_internals:BACKEND_OPS.core.DEFAULT_DEVICE",
        "torch:_C._storage_Use_Count",
        "torch:Tensor._version",
        "torch:_C._functions.MulBackward0._input_metadata",
        "torch.autograd.function:custom_function_call",
        "torch:nn.parallel.DistributedDataParallel._active_ddp_module",
        "torch._dynamo:nonstrict_trace",
        "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    ],
    "mlx": [
        "keras_mlx.src.ops.core:_unstack_leading",
        "keras_mlx.src.ops.core:UnboundedLoopError",
        "keras_mlx.src.ops.core:custom_gradient.__call__.__code__",
        "keras_mlx.src.ops.core:vectorized_map.__code__",
        "keras_mlx.src.random:_TRACING_COMPILED_STEP",
        "keras_mlx.src.trainer:Trainer.train_step",
        "keras_mlx.src.variable:Variable.__array__",
        "keras.src.backend.common.global_state:get_global_attribute",
        "keras:Model._get_mlx_state",
    ],
}
EXPORTERS = ["onnx:export_onnx", "openvino:export_openvino", "litert:export_litert"]
if KERAS >= (3, 16):
    EXPORTERS.append("xla_saved_model_archive:XLASavedModelArchive")


@pytest.mark.parametrize("name", NAMES["keras"] + NAMES[BACKEND])
def test_the_name_exists(name):
    pkgutil.resolve_name(name)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_exporter_is_defined_in_its_module(exporter):
    """The plugins look for that module on the call stack, so a re-export would not do."""
    name = f"keras.src.export.{exporter}"
    assert pkgutil.resolve_name(name).__module__ == name.partition(":")[0]


@pytest.mark.parametrize("hook", OPTIMIZER_HOOKS)
def test_keras_calls_the_optimizer_s(hook):
    calls = []
    spy = type("Spy", (keras.optimizers.Optimizer,), {hook: lambda *_: calls.append(hook)})
    spy.update_step = lambda *_: None
    optimizer = spy(0.1, weight_decay=0.1, gradient_accumulation_steps=2)
    weight = keras.Variable(1.0)
    for _ in range(2):
        optimizer.apply([ops.ones(())], [weight])
    assert calls
    assert keras_internals.weights_of(optimizer)[0] is weight and int(optimizer._iterations) == 2


def test_an_optimizer_has_the_parts_that_a_wrapper_passes_on():
    (optimizer := keras.optimizers.SGD(use_ema=True)).build([keras.Variable(1.0)])
    assert all(hasattr(optimizer, name) for name in keras_internals.OPTIMIZER_PARTS)


def seen_in(run, probe):
    """What `probe` gives each time that `run` calls the function that it is handed."""
    seen = []
    run(lambda x: seen.append(probe()) or x)
    return seen


def model_around(function):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, function)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def test_in_symbolic_scope():
    def run(function):
        keras.layers.Lambda(function)(keras.Input(batch_shape=(1,)))
        function(X)

    seen = seen_in(run, keras_internals.is_building)
    assert seen[0] and not seen[-1]


def test_the_stateless_scope_and_the_one_around_it():
    variable = keras.Variable(1.0)

    def inside():
        assert keras_internals.current_scope() is scope and float(variable.value) == 2
        keras.layers.Layer().add_loss(ops.zeros(()))

    with keras.StatelessScope([(variable, 2.0)], collect_losses=True):
        (scope := Scope()).run(inside)
    assert scope.would_lose_losses() and not keras_internals.in_stateless_scope()


@pytest.mark.parametrize("method", frames.LOOPS)
def test_the_trainer_s_frame_and_its_state_local(method):
    def probe():
        loops = frames.running_loops()
        return [(each.frame.f_code.co_name, "state" in each.frame.f_locals) for each in loops]

    def run(function):
        getattr(model_around(function), method)(*[X] * (1 if method == "predict" else 2), verbose=0)

    assert seen_in(run, probe)[-1] == [(method, IS_STATELESS)]


@pytest.mark.skipif(BACKEND != "mlx", reason="Only its plugin looks for this frame.")
def test_the_frame_of_the_trainer_s_derivative():
    def run(function):
        model_around(function).train_on_batch(X, X)

    assert seen_in(run, plugin().is_tracing)[-1] is False


def test_the_rnn_probe():
    def run(function):
        keras.layers.SimpleRNN(1, activation=function)(X[None])
        function(X)

    assert seen_in(run, frames.in_rnn_cell)[-2:] == [True, False]


def test_the_remat_probe():
    def run(function):
        function(X)
        native_grad(keras.remat(lambda x: ops.sin(function(x))), ops.ones(1))

    # JAX runs the Python code once, and repeats only its trace.
    assert seen_in(run, lambda: bool(plugin().repeats("weight", [])))[:2] == [
        False,
        BACKEND != "jax" and HAS_REMAT,
    ]


if BACKEND == "tensorflow":

    def test_the_attributes_of_a_branch_and_of_its_gradient():
        """The plugin reads both with a default."""
        import tensorflow as tf

        graphs = []

        @tf.custom_gradient
        def spy(x):
            graphs.append(tf.compat.v1.get_default_graph())
            return x * 1, lambda dy: graphs.append(tf.compat.v1.get_default_graph()) or dy

        tf.function(lambda x: native_grad(lambda x: tf.cond(x > 0, lambda: spy(x), lambda: x), x))(
            ops.ones(())
        )
        assert graphs[0].is_control_flow_graph and graphs[-1]._forward_graph is not None


def test_what_a_view_reads_of_a_layer():
    layer = keras.layers.Dense(1)
    layer.mean = keras.metrics.Mean()
    assert "inputs" in keras_internals.call_signature(layer).parameters
    assert list(keras_internals.own_metrics(layer)) == [layer.mean]
    assert layer._convert_input_args and not layer._allow_non_tensor_positional_args


def test_the_modules_that_a_place_can_t_leave():
    for name in (*places._TRACING, changes._OP):
        assert pkgutil.resolve_name(name).__name__ == name


def test_the_initial_epoch():
    assert keras_internals.take_initial_epoch(model_around(None)) == 0


def test_where_trainable_is_kept():
    for part in (keras.layers.Dense(1), keras.Variable(1.0)):
        part.trainable = False
        assert getattr(part, keras_internals.TRAINABLE) is False
