import multigrad as mg


def test_a_repr_shows_the_name_and_the_settings():
    @mg.host_op("(n)->(n)", name="halve")
    def halve(x, *, by=2):
        return x / by

    assert repr(halve.with_options(by=3)) == "<host op halve(x, by=3)>"
    assert "op=<op multigrad.spike(v)>" in repr(mg.OpLayer(mg.ops.spike))
    assert repr(mg.optimizers.LBFGS(5)) == "LBFGS(memory=5)"
    assert repr(mg.random.Initializer(seed=1)) == "Initializer('glorot_uniform', seed=1)"
