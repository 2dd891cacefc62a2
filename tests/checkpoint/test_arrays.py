import jax.numpy as jnp
import pytest

from jaxllama.checkpoint import arrays


def test_the_time_that_a_write_may_take_is_ours_and_not_orbaxs(tmp_path, monkeypatch):
    assert arrays._WRITE_SECONDS > 780e9 / 20e6  # 65b, on storage that takes 20 MB/s
    monkeypatch.setattr(arrays, "_WRITE_SECONDS", 1e-9)
    with pytest.raises(TimeoutError):
        arrays.start_writing(str(tmp_path / "1"), {"weights": {"a": jnp.ones(8)}}, {}).result()
