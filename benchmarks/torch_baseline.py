"""PyTorch's side of a race: the speeds that jaxllama has to beat on the same work. speed.py starts it.

A job has a shape, a mode, rows, a length and passes. Full training keeps fp32 weights and Adam state, and clips.

| Mode | Is |
| tuned | transformers' class with torch.compile on each block and the loss, cuDNN attention and fused AdamW |
| fp8 | `tuned` with torchao's tensorwise float8 |
| lora | PEFT (r=8, q and v) with gradient checkpointing, not compiled |
| lora-tuned | PEFT without checkpointing, compiled |
| liger | Liger-Kernel's RMSNorm, RoPE, SwiGLU and cross-entropy, not compiled |
| liger-tuned | `tuned` with Liger-Kernel's cross-entropy |
| liger-chunked | `tuned` with Liger-Kernel's head and cross-entropy in one, which works in chunks |
| titan, titan-fp8 | torchtitan's own trainer, and the same with its tensorwise float8; see titan_baseline.py |
"""

import contextlib
import functools
import gc
from types import SimpleNamespace

import race
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM

# width, layers, heads, kv heads, mlp width, vocabulary
SHAPES = {
    "125m": (768, 12, 12, 12, 2048, 32000),
    "1b": (2048, 22, 32, 4, 5632, 32000),
    "llama3-1b": (2048, 16, 32, 8, 8192, 128256),
    "7b-8l": (4096, 8, 32, 32, 11008, 32000),
    "7b": (4096, 32, 32, 32, 11008, 32000),
    "qwen3-600m": (1024, 28, 16, 8, 3072, 151936),
    "olmoe-4l": (2048, 4, 16, 16, 1024, 50304),
}
FAMILIES = {
    "qwen3-600m": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
    # It computes no router losses, which can only make it faster.
    "olmoe-4l": {"model_type": "olmoe", "experts_implementation": "grouped_mm", "pad_token_id": None},
}


class InBfloat16(torch.nn.Module):
    """Autocast leaves grouped matmuls out. Given float32, compiled transformers would loop over the experts."""

    def forward(self, weight):
        return weight.bfloat16()


def build(args, shape):
    width, layers, heads, kv_heads, mlp, vocab = shape
    config = AutoConfig.for_model(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        vocab_size=vocab,
        max_position_embeddings=args.length,
        use_cache=False,
        **FAMILIES.get(args.shape, {"model_type": "llama"}),
    )
    lora = args.mode.startswith("lora")
    torch.set_default_dtype(torch.bfloat16 if lora else torch.float32)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config)
    torch.set_default_dtype(torch.float32)
    for experts in [module for module in model.modules() if hasattr(module, "gate_up_proj")]:
        for name in ("gate_up_proj", "down_proj"):
            parametrize.register_parametrization(experts, name, InBfloat16(), unsafe=True)
    if args.mode == "lora":
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if lora:
        from peft import LoraConfig, get_peft_model

        get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, lora_dropout=0.1))
    if args.mode == "fp8":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model.layers)
    if args.mode == "liger":  # this replaces RoPE in the whole process
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=model)
    return model.train()


def head_loss(head, hidden, targets):
    return F.cross_entropy(head(hidden).float().flatten(0, 1), targets.flatten())


def liger_loss(head, hidden, targets):
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()(head(hidden).flatten(0, 1), targets.flatten())


def liger_chunked_loss(head, hidden, targets):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(
        head.weight.bfloat16(), hidden.bfloat16().flatten(0, 1), targets.flatten()
    )


LOSSES = {"liger": liger_loss, "liger-tuned": liger_loss, "liger-chunked": liger_chunked_loss}


def stepper(args, shape):
    model, loss_of = build(args, shape), LOSSES.get(args.mode, head_loss)
    if args.mode not in ("lora", "liger"):
        for block in model.model.layers:
            block.compile()
        loss_of = torch.compile(head_loss) if loss_of is head_loss else loss_of
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def step():
        for _ in range(args.passes):
            tokens = torch.randint(0, model.config.vocab_size, (args.rows, args.length + 1), device="cuda")
            with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
                with torch.autocast("cuda", torch.bfloat16):
                    # A bf16 residual stream, as under FSDP's mixed precision.
                    embedded = model.model.embed_tokens(tokens[:, :-1]).bfloat16()
                    loss = loss_of(model.lm_head, model.model(inputs_embeds=embedded).last_hidden_state, tokens[:, 1:])
                loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ends(args, shape):
    """Trains, and gives the time at which each step ended."""
    if is_titan := args.mode.startswith("titan"):
        import titan_baseline
    step = titan_baseline.stepper(args, shape) if is_titan else stepper(args, shape)
    events = []
    while True:
        step()
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
        if len(events) > 1:
            events[-2].synchronize()
            yield events[0].elapsed_time(events[-2]) / 1000


def run(args, shape, timer):
    torch.cuda.reset_peak_memory_stats()
    with contextlib.closing(ends(args, shape)) as steps:
        return {"seconds": timer(steps), "gib": torch.cuda.max_memory_allocated() / 2**30}


def free():
    torch.cuda.synchronize()
    gc.collect()
    for weight in (x for x in gc.get_objects() if type(x) is torch.nn.Parameter):  # the compiler holds on to some
        weight.untyped_storage().resize_(0)
    torch.cuda.empty_cache()


def prepare(job):
    args = SimpleNamespace(**job)
    width, _, *rest = shape = SHAPES[args.shape]
    run(SimpleNamespace(**job | {"passes": 1}), (width, 2, *rest), next)  # this compiles all that is needed
    return functools.partial(run, args, shape, race.seconds_per_step)


if __name__ == "__main__":
    torch._dynamo.config.recompile_limit = 64  # beyond it, a later job would run uncompiled
    torch._dynamo.config.automatic_dynamic_shapes = False  # or with slower kernels
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    race.serve(prepare, free=free)
