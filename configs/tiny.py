"""A small Llama that learns Python from the standard library's source, in a few minutes on a laptop.

python -m jaxllama.train --config=configs/tiny.py
"""

import glob
import sysconfig

from ml_collections import ConfigDict

from jaxllama.config import defaults


def get_config() -> ConfigDict:
    config = defaults()
    config.model.update(num_layers=2, hidden_size=128, num_heads=4, num_kv_heads=2, mlp_size=384)
    config.data.train = f'"{glob.escape(sysconfig.get_path("stdlib"))}/*.py"'
    config.data.update(tokenizer="train:1024", seq_len=128, split="95,5,0")
    # CPUs have no fast bfloat16.
    config.train.update(steps=500, batch_size=16, dtype="float32")
    config.optimizer.update(learning_rate=4e-3, min_learning_rate=0.0, warmup=40)
    config.eval.update(every_steps=250, batches=10, prompts=["def read(self"])
    config.checkpoint.every_steps = 250
    config.log.every_steps = 25
    return config
