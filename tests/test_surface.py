"""Pins all that is public. Add a line to surface.txt for something new; a line that is there must stay true."""

import argparse
import importlib
import inspect
from pathlib import Path

import pytest

import jaxllama
from jaxllama.__main__ import _COMMANDS
from jaxllama.config import loading, schema
from tests import support


def parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else index
        yield f"python {name} {place} {parameter.replace(annotation=parameter.empty)}"


def python_names():
    for name in jaxllama.__all__:
        yield f"python {name}"
        if inspect.isfunction(thing := getattr(jaxllama, name)):
            yield from parameters(name, thing)
    for name, method in vars(jaxllama.Model).items():
        if not name.startswith("_"):
            yield from parameters(f"Model.{name}", method)


def flags(monkeypatch):
    def stop(parser, *arguments):
        raise LookupError(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
    for name in _COMMANDS:
        with pytest.raises(LookupError) as stopped:
            importlib.import_module(f"jaxllama.{name}").main([])
        for action in stopped.value.args[0]._actions[1:]:
            yield f"flag {name} {action.option_strings[0]} {'required' if action.required else repr(action.default)}"


def run_files(run_dir):
    yield from (f"file {path.name}" for path in run_dir.iterdir())
    yield from (f"status {field}" for field in support.status(run_dir))
    yield from (f"metrics {kind} {field}" for kind in ("train", "eval") for field in support.lines(run_dir, kind)[-1])


def test_the_public_surface_is_exactly_what_is_pinned(monkeypatch, unbroken):
    found = {*python_names(), *flags(monkeypatch), *run_files(unbroken)}
    found |= {f"key {key} {default!r}" for key, (_, default) in schema.KEYS.items()}
    found |= {f"preset {path.stem}" for path in loading.PRESETS.glob("*.py")}
    assert sorted(found) == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_a_loaded_model_takes_what_the_protocol_says():
    from jaxllama.run.loaded_model import LoadedModel

    for name in (name for name in vars(jaxllama.Model) if not name.startswith("_")):
        assert list(parameters(name, getattr(LoadedModel, name))) == list(
            parameters(name, getattr(jaxllama.Model, name))
        )
