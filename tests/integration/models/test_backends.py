"""The set-up of Keras's backends."""

from unittest.mock import Mock

import pytest

from bidreplay.models.backends import get_backend
from bidreplay.replay import InputError


@pytest.mark.training
def test_tensorflow_uses_a_gpu_that_the_caller_has_already_initialized(monkeypatch):
    from bidreplay.models.backends import tensorflow_backend

    config = Mock()
    config.list_physical_devices.return_value = ["GPU:0"]
    config.experimental.set_memory_growth.side_effect = RuntimeError("Physical devices cannot be modified")
    monkeypatch.setattr(tensorflow_backend, "tf", Mock(config=config))

    assert tensorflow_backend.initialize_backend.__wrapped__() == "GPU"
    config.experimental.enable_op_determinism.assert_called_once()


def test_unsupported_keras_backend_is_refused(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    with pytest.raises(InputError, match='KERAS_BACKEND must be tensorflow or jax, got "torch"'):
        get_backend()
