"""The optax chain."""

from collections.abc import Mapping

import optax

from jaxllama.optim.settings import OptimizerSettings


def create(settings: OptimizerSettings, roles: Mapping[str, str]) -> optax.GradientTransformation:
    """AdamW without its learning rate, which the step applies: the schedule is host arithmetic.

    The links' names become the names of arrays in checkpoints.
    """
    decayed = {name: role != "norm" for name, role in roles.items()}
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()),
        ("adam", optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)),
        ("decay", optax.add_decayed_weights(settings.weight_decay, mask=decayed)),
    )
