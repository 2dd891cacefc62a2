"""Divides the weights into groups, each with its rule, rate and decay, and updates each by its own optax chain."""

import dataclasses
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxllama.common.errors import require
from jaxllama.optim.clipping import clip
from jaxllama.optim.optimizers import ADAM, OPTIMIZERS, Spec, UpdateRule
from jaxllama.optim.settings import OptimizerSettings
from jaxllama.optim.stochastic_rounding import rounded_like, widened

# A link sees one group at a time. Beside each weight's arrays, groups can share only its counters.
Link = Callable[[OptimizerSettings, Mapping[str, Spec]], optax.GradientTransformation]


class Treatment(NamedTuple):
    decays: bool
    rate: float = 1.0  # a factor on the schedule's learning rate


# There is no default, so that a new role cannot be decayed by accident.
BY_ROLE = {
    "projection": Treatment(decays=True),
    "embedding": Treatment(decays=True),
    "head": Treatment(decays=True),
    "router": Treatment(decays=True),
    "adapter": Treatment(decays=True),
    "token": Treatment(decays=True),  # new tokens' rows, beside adapters
    "norm": Treatment(decays=False),
    "bias": Treatment(decays=False),
}


def _factors(settings: OptimizerSettings, roles: Collection[str]) -> dict[str, tuple[float, float]]:
    """On each role's learning rate and weight decay."""
    rates, decays = settings.rate_factors, settings.decay_factors
    for key, factors in (("group_rates", rates), ("group_decays", decays)):
        require(
            all(role in roles for role in factors),
            f"optimizer.{key}={getattr(settings, key)!r} names a group in which this run trains no weight; "
            f"its groups are {', '.join(sorted(roles))}",
        )
    return {role: (rates.get(role, BY_ROLE[role].rate), decays.get(role, BY_ROLE[role].decays)) for role in roles}


def adam(settings: OptimizerSettings, specs: Mapping[str, Spec]) -> optax.GradientTransformation:
    return optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)


def decay(settings: OptimizerSettings, specs: Mapping[str, Spec]) -> optax.GradientTransformation:
    return optax.add_decayed_weights(settings.weight_decay) if settings.weight_decay else optax.identity()


def links_of(rule: UpdateRule) -> dict[str, Link]:
    """The names become those of arrays in checkpoints. The learning rate is no link: it is host arithmetic."""
    return {"clip": clip, rule.link: pkgutil.resolve_name(rule.create), "decay": decay}


class Updated(NamedTuple):
    """What an update changes."""

    weights: dict[str, Any]
    state: dict[str, Any]  # by link
    cast: dict[str, Any]  # the copies in the compute precision, of those weights that have one


def owner(path: tuple[Any, ...], names: Collection[str]) -> str | None:
    """The weight under whose name an array of the state is kept. A counter has none."""
    return next((entry.key for entry in path if getattr(entry, "key", None) in names), None)


class UpdateControls(NamedTuple):
    grad_norm: Any  # over all groups
    learning_rate: Any
    applies: Any  # False leaves everything as it was
    seed: Any = 0  # another in each step
    after: Any = None  # what else has been computed from the old weights, and so must come first


@dataclass(frozen=True)
class Group:
    specs: Mapping[str, Spec]
    links: Mapping[str, Link]
    settings: OptimizerSettings  # with this group's weight decay
    rate: float

    @property
    def chain(self) -> Any:
        return optax.named_chain(*((name, link(self.settings, self.specs)) for name, link in self.links.items()))

    def apply(self, old: Updated, gradients: dict[str, Any], controls: UpdateControls) -> Updated:
        direction, state = self.chain.update(gradients, old.state, old.weights, grad_norm=controls.grad_norm)
        moved = optax.tree.add_scale(old.weights, -self.rate * controls.learning_rate, direction)
        weights, state = optax.tree.where(controls.applies, (moved, dict(state)), (old.weights, old.state))
        return Updated(weights, state, {name: weights[name].astype(half.dtype) for name, half in old.cast.items()})


@dataclass(frozen=True)
class Optimizer:
    """Its state is kept by link and weight, so a checkpoint does not depend on how the weights are grouped."""

    groups: Sequence[Group]

    @classmethod
    def create(cls, settings: OptimizerSettings, specs: Mapping[str, Spec]) -> "Optimizer":
        own = OPTIMIZERS[settings.name]
        taken = own.takes(specs)
        factors, groups = _factors(settings, {spec.role for spec in specs.values()}), []
        for rule, names in ({ADAM: [name for name in specs if name not in taken]} | {own: taken}).items():
            kinds = dict.fromkeys(factors[specs[name].role] for name in names)
            for rate, decays in kinds or [(1, 0)]:  # checkpoints have even an idle rule's counter
                members = {name: specs[name] for name in names if factors[specs[name].role] == (rate, decays)}
                decayed = dataclasses.replace(settings, weight_decay=settings.weight_decay * decays)
                groups.append(Group(members, links_of(rule), decayed, rate))
        return cls(groups)

    def init(self, weights: dict[str, Any]) -> dict[str, Any]:
        states = [dict(group.chain.init(self._part(weights, group.specs))) for group in self.groups]
        whole = self._joined(states)
        for link in (link for link in whole if sum(link in state for state in states) > 1):
            shared = (x for x in jax.tree.leaves(whole[link], is_leaf=self._is_by_weight) if not isinstance(x, dict))
            require(
                all(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in shared),
                f"the optimizer's link {link!r} keeps a number for all its weights, but they are in several groups, "
                "which can share only counters; give it weights of one rate and decay",
            )
        return whole

    def apply(self, old: Updated, gradients: dict[str, Any], controls: UpdateControls) -> Updated:
        new = []
        for group in self.groups:
            own, own_gradients = self.share(old, group, group.specs), self._part(gradients, group.specs)
            if any(weight.dtype == jnp.bfloat16 for weight in own.weights.values()):
                new.append(rounded_like(own, group.apply(widened(own), own_gradients, controls), controls.seed))
            else:
                new.append(group.apply(own, own_gradients, controls))
        return Updated(*map(self._joined, zip(*new, strict=True)))

    def share(self, whole: Updated, group: Group, names: Collection[str]) -> Updated:
        """What a group needs to update these of its weights."""
        return self._part(whole._replace(state={link: whole.state[link] for link in group.links}), names)

    def _is_by_weight(self, node: Any) -> bool:
        return isinstance(node, dict) and all(any(name in group.specs for group in self.groups) for name in node)

    def _part(self, tree: Any, names: Collection[str]) -> Any:
        def chosen(node: Any) -> Any:
            return {name: node[name] for name in names if name in node} if isinstance(node, dict) else node

        return jax.tree.map(chosen, tree, is_leaf=self._is_by_weight)

    def _joined(self, parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
        def united(first: Any, second: Any) -> Any:
            return first | second if isinstance(first, dict) else first

        whole: dict[str, Any] = {}
        for key, value in (item for part in parts for item in part.items()):
            whole[key] = jax.tree.map(united, whole[key], value, is_leaf=self._is_by_weight) if key in whole else value
        return whole
