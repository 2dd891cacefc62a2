"""Lets launches in one process share a traced step, since tracing and loading it again is most of a tiny run's time.

A test that counts compilations, or changes what the step is made of without changing the config, uses `own_engines`.
"""

import copy
import dataclasses
import functools
from unittest import mock

import jax
import numpy as np

from jaxllama.checkpoint import fingerprint
from jaxllama.model.blueprint import Blueprint
from jaxllama.model.execution import Execution
from jaxllama.model.settings import FREE_KEYS
from jaxllama.startup.fitting import checked_plan
from jaxllama.training.callbacks.evaluation import Evaluator
from jaxllama.training.engine import Engine
from jaxllama.training.planning.step_plan import StepSpec
from jaxllama.training.step import Controls

_OF_THE_HOST = {
    *("learning_rate", "min_learning_rate", "schedule", "schedule_unit", "warmup", "warmup_unit", "decay_end"),
    *("cooldown", "steps", "samples", "tokens", "epochs", "skip_steps", "max_nonfinite_steps"),
}


@functools.lru_cache(12)
def _slot(key):
    return {}


def _what(spec):
    settings = [
        (key, x) for part in (spec.optimizer, spec.train) for key, x in vars(part).items() if key not in _OF_THE_HOST
    ]
    return settings, dataclasses.astuple(spec.model), spec.lora, sorted(spec.mask), spec.seq_len, spec.weight_stats


_first_specs = {}


class _Spec(StepSpec):
    @functools.cached_property
    def _first(self):
        plain = StepSpec(**{field.name: getattr(self, field.name) for field in dataclasses.fields(self)})
        return _first_specs.setdefault(repr(_what(self)), plain)

    blueprint = property(lambda self: self._first.blueprint)
    shapes = property(lambda self: self._first.shapes)


def checked_plan_for(*arguments, **options):
    """A launch plans three times, and would trace the model and its initial state for each."""
    with mock.patch("jaxllama.startup.fitting.StepSpec", _Spec):
        return checked_plan(*arguments, **options)


class _Engine(Engine):
    def compile(self, row):
        """A ramp has a program of its own, and most tests end before the one for full batches would run."""
        passes = np.int32(1) if self.plan.spec.train.rampup and self.batch_shape[0] > 1 else None
        with mock.patch("jaxllama.training.engine.Controls", functools.partial(Controls, passes=passes)):
            return super().compile(row)


def engine_for(plan):
    spec = plan.spec
    how = (plan.settings(), plan.batch_shape, plan.loss_chunks, plan.layout.settings)
    slot = _slot(repr((how, _what(spec), plan.hardware, jax.__version_info__)))
    engine = copy.copy(slot.get("engine") or slot.setdefault("engine", _Engine(plan)))
    engine.plan, engine._seed, engine.shared = plan, np.uint32(spec.seed), slot
    return engine


initial_state = Engine.initial_state


@functools.lru_cache(64)
def _drawn(model, lora):
    return jax.jit(Blueprint(model, Execution(lora=lora)).initialize)


def quick_initial_state(engine, given=None):
    """Random draws are slow to compile, so all meshes, optimizers and precisions share one device's."""
    model, given = engine.plan.spec.model, given or {}
    model = dataclasses.replace(model, **{key: getattr(type(model), key) for key in FREE_KEYS})
    places = {name: leaf.sharding for name, leaf in engine.abstract_state.all_weights.items() if name not in given}
    drawn = jax.device_get(_drawn(model, engine.plan.spec.lora)(engine._seed)) if places and not given else {}
    return initial_state(engine, given | {name: jax.device_put(drawn[name], places[name]) for name in drawn})


survey = fingerprint._survey


def quick_survey(arrays):
    """One program for each shape, where a launch would compile one for its whole state on its mesh."""
    return jax.tree.map(lambda array: survey(np.asarray(array)), arrays)


def evaluator_for(engine, *arguments):
    evaluator = Evaluator(engine, *arguments)
    evaluator._score = getattr(engine, "shared", {}).setdefault("score", evaluator._score)
    return evaluator
