import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxllama.checkpoint import arrays


def test_the_time_that_a_write_may_take_is_ours_and_not_orbaxs(tmp_path, monkeypatch):
    assert arrays._WRITE_SECONDS > 780e9 / 20e6  # 65b, on storage that takes 20 MB/s
    monkeypatch.setattr(arrays, "_WRITE_SECONDS", 1e-9)
    with pytest.raises(TimeoutError):
        arrays.start_writing(str(tmp_path / "1"), {"weights": {"a": jnp.ones(8)}}, {}).result()


@pytest.mark.parametrize(
    ("shape", "split", "staged"),
    [
        ((8, 16), (None, ("data", "fsdp")), (8, 2)),
        ((8, 16), (None, "fsdp"), (2, 8)),
        ((8, 16), (), (1, 16)),
        ((3, 16), (), (1, 16)),
        ((), (), ()),
    ],
)
def test_host_memory_is_pinned_once_for_all_the_replicas(shape, split, staged):
    sharding = NamedSharding(jax.make_mesh((4, 2), ("data", "fsdp"), devices=jax.devices("cpu")), PartitionSpec(*split))
    assert arrays.staged_shape(jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)) == staged
