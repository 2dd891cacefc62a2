"""The step of torchtitan's own trainer, on its Llama of a given shape: compiled, with no checkpointing.

It is written for torchtitan 0.2.2, the release that goes with PyTorch 2.11.
"""

import dataclasses
import functools
import itertools
import os
import socket
import tempfile

import torch
from torchtitan.config import ConfigManager
from torchtitan.models import llama3
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

_NAMES, _FOLDER = (f"race{number}" for number in itertools.count()), tempfile.TemporaryDirectory()


def stepper(args, shape):
    with socket.create_server(("127.0.0.1", 0)) as server:
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ.update(alone, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(server.getsockname()[1]))
    (width, layers, heads, kv_heads, mlp, vocab), name = shape, next(_NAMES)
    # It rounds 8/3 of the width up to `multiple_of`.
    sizes = {"dim": width, "n_layers": layers, "n_heads": heads, "n_kv_heads": kv_heads, "multiple_of": mlp}
    unused = dict.fromkeys(("build_dataloader_fn", "build_tokenizer_fn", "state_dict_adapter"))
    flavors = {"own": llama3.TransformerModelArgs(vocab_size=vocab, **sizes)}
    register_train_spec(name, dataclasses.replace(llama3.get_train_spec(), model_args=flavors, **unused))
    settings = {
        "model.name": name,
        "model.flavor": "own",
        "model.hf_assets_path": _FOLDER.name,
        "job.dump_folder": _FOLDER.name,
        "training.local_batch_size": args.rows,
        "training.global_batch_size": args.rows * args.passes,
        "training.seq_len": args.length,
        "activation_checkpoint.mode": "none",
        "optimizer.lr": 1e-4,
        "lr_scheduler.warmup_steps": 0,
    }
    if args.mode == "titan-fp8":  # its head stays in bfloat16, as everyone's does
        settings |= {"model.converters": "quantize.linear.float8", "quantize.linear.float8.filter_fqns": "output"}
    flags = [str(word) for key, value in settings.items() for word in (f"--{key}", value)]
    trainer = Trainer(ConfigManager().parse_args([*flags, "--compile.enable"]))
    trainer.step = 2  # one at which it logs nothing

    def batches():
        while True:
            tokens = torch.randint(0, vocab, (args.rows, args.length + 1))
            yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()

    return functools.partial(trainer.train_step, batches())
