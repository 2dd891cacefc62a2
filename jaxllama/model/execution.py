"""How a model is computed and adapted. None of it changes the base weights' shapes or meaning."""

from dataclasses import dataclass, field

from jaxllama.model.settings import LoraSettings, Remat


@dataclass(frozen=True)
class Execution:
    dtype: str = "float32"
    attention: str = "reference"
    grouped_matmul: str = "plain"
    unroll: bool = False
    lora: LoraSettings = field(default_factory=LoraSettings)
    pipeline_microbatches: int = 0
    fused: tuple[str, ...] = ()  # the operations that take a fused kernel and not its plain twin
    fp8: bool = False
    loss_chunks: int = 1
    remat: Remat = field(default_factory=Remat)
    gathers_layers: bool = False  # the weights arrive split over `fsdp`, and each layer gathers its own
    streams: bool = False  # each layer fetches its matrices from the host, whenever it runs
    rounds_once: bool = False  # to fp8, the trained matrices, before the first pass and not in each
