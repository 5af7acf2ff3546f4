import multigrad as mg
import black_box_arm as example
import grpc
import keras
import numpy as np
import pytest
from support import close, numpy


@pytest.mark.extras
@pytest.mark.slow
def test_training_survives_the_death_of_a_real_server():
    def values(model):
        return [numpy(variable) for variable in (*model.weights, *model.optimizer.variables)]

    class Kill(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 2:
                self.last_good = values(self.model)
                example.simulator.stop()

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.05), example.distance_to_target)
    kill, roll_back = Kill(), mg.callbacks.RollBackOnError()
    with example.simulator:
        targets = example.reachable_targets(48, seed=0)
        before = model.evaluate(targets, targets, verbose=0)
        with pytest.raises(grpc.RpcError):
            model.fit(targets, targets, 8, callbacks=[kill, roll_back], verbose=0)
        assert int(model.optimizer.iterations) == 3
        for actual, expected in zip(values(model), kill.last_good, strict=True):
            close(actual, expected, 0)

        example.simulator.start()
        model.fit(targets, targets, 8, epochs=8, callbacks=[roll_back], verbose=0)
        assert int(model.optimizer.iterations) == 51
        assert np.less(model.evaluate(targets, targets, verbose=0), before / 4)
