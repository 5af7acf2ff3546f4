"""Keras's callbacks in `fit_full_batch`, where they save, load or run the model on an engine."""

import csv

import multigrad as mg
import keras
import pytest
from multigrad.optimizers import LBFGS
from sample_layers import Total
from small_models import COLUMN, X, Y, flat, line, network
from support import close, numpy


@pytest.mark.slow
def test_stopping_logging_and_checkpoints_see_the_accepted_points(tmp_path):
    model = network(LBFGS())
    callbacks = [
        keras.callbacks.EarlyStopping("loss", min_delta=0.01, patience=2),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras", "loss", save_best_only=True),
    ]
    result = mg.fit_full_batch(model, X, Y, callbacks=callbacks, verbose=0)
    assert result.message == "Stopped by a callback."
    rows = csv.DictReader((tmp_path / "log.csv").read_text("utf-8").splitlines())
    close([float(row["loss"]) for row in rows], result.history[1:])
    close(flat(keras.models.load_model(tmp_path / "last.keras")), flat(model), 0)


def test_checkpoints_by_batch_and_resuming_from_a_backup(tmp_path):
    def run(*callbacks):
        model, y = line(keras.optimizers.Adam(0.1)), 3 * COLUMN
        mg.fit_full_batch(model, COLUMN, y, max_iterations=5, callbacks=list(callbacks), verbose=0)
        return model

    whole = run(keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", save_freq=2))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2.keras", "4.keras"]
    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 3))
    with pytest.raises(ZeroDivisionError):
        run(keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), crash)
    epochs = []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch))
    resumed = run(keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), count)
    assert epochs == [3, 4]
    close(resumed.weights[0], numpy(whole.weights[0]))


def test_a_callback_may_evaluate_a_stateful_model():
    model = line(None, Total(streams=3))
    validate = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.evaluate(COLUMN, COLUMN, verbose=0)
    )
    mg.fit_full_batch(model, COLUMN, 2 * COLUMN, callbacks=[validate], verbose=0)
    close(model.weights[0], [[2]], 1e-4)
