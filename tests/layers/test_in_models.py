import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from keras_noisy.layers import noisy_layers, sigma_stats, strip_noise
from tests.helpers import run_python
from tests.layers.models import MAKERS, inputs_for, make

FORMS = ["sequential", "functional", "subclassed"]


def array(tensor):
    return keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32"))


@pytest.mark.parametrize("form", FORMS)
def test_stock_fit_trains_sigma_and_predict_is_clean(form):
    """One model holds a model of each kind of layer, so that a single `fit` trains them all."""
    models = [make(kind, form) for kind in MAKERS]
    batches = [inputs_for(kind) for kind in MAKERS]
    inputs = [keras.Input(x.shape[1:]) for x in batches]
    whole = keras.Model(inputs, [model(x) for model, x in zip(models, inputs, strict=True)])
    before = sigma_stats(whole)
    xla = form == "functional" and keras.backend.backend() != "torch"
    whole.compile("sgd", ["mse"] * len(models), jit_compile=xla, run_eagerly=not xla)
    whole.fit(batches, [np.ones((6, *y.shape[1:])) for y in whole.outputs], verbose=0)
    after = sigma_stats(whole)
    assert [path for path in before if after[path] == before[path]] == []
    for model, x in zip(models, batches, strict=True):
        assert_array_equal(array(model(x)), array(model(x)))
        assert not np.allclose(array(model(x, training=True)), array(model(x, training=True)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", MAKERS)
def test_strip_noise_keeps_the_means(kind, form):
    model, x = make(kind, form), inputs_for(kind)
    stripped = strip_noise(model)
    assert noisy_layers(model) and not noisy_layers(stripped)
    assert_allclose(array(stripped(x, training=True)), array(model(x)), atol=1e-6)
    assert not set(map(id, stripped.weights)) & set(map(id, model.weights))


@pytest.mark.parametrize("kind", MAKERS)
def test_other_precisions_stay_close_to_float32(kind, precision):
    if "conv" in kind and (precision, keras.backend.backend()) == ("float64", "torch"):
        pytest.skip("Keras's own Conv2D fails there too.")
    model, x = make(kind), inputs_for(kind)
    keras.config.set_dtype_policy("float32")
    reference = make(kind)
    reference.set_weights(model.get_weights())
    assert_allclose(array(model(x)), array(reference(x)), atol=0.3)
    assert np.isfinite(array(model(x, training=True))).all()


@pytest.mark.slow
def test_each_layer_loads_in_a_new_process(tmp_path):
    for kind in MAKERS:
        model = make(kind)
        model.save(tmp_path / f"{kind}.keras")
        np.savez(tmp_path / kind, x=inputs_for(kind), y=array(model(inputs_for(kind))))
        (tmp_path / f"{kind}.json").write_text(
            json.dumps(model.layers[1].get_config(), sort_keys=True)
        )
    code = """
import json, pathlib, sys, warnings
import keras, keras_noisy, numpy as np
warnings.simplefilter("error", UserWarning)
for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    model, saved = keras.saving.load_model(path), np.load(path.with_suffix(".npz"))
    assert np.array_equal(keras.ops.convert_to_numpy(model(saved["x"])), saved["y"])
    config = json.dumps(model.layers[1].get_config(), sort_keys=True)
    assert config == path.with_suffix(".json").read_text(), config
    print(path.stem)
extras = {"ray", "plado", "ale_py", "sqlalchemy", "tf2onnx"} & set(sys.modules)
assert not extras, extras
"""
    assert set(run_python(code, tmp_path).split()) == set(MAKERS)


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="It is about other backends.")
def test_agents_say_which_backend_they_need():
    from keras_noisy.agents import DQN

    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        DQN()
