"""From `--config=C --config.KEY=VALUE ...` to a `Config`."""

import argparse
import runpy
import traceback
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxllama.common.errors import UserError, require
from jaxllama.config import schema
from jaxllama.config.schema import Config
from jaxllama.model.settings import ShapeError

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the presets inside the package, and a checkout beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"
_inside_a_file = ContextVar("inside_a_file", default=False)


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        help="a Python file with get_config(), or a preset's name; change its keys with --config.KEY=VALUE",
    )


def load(name: str, flags: Sequence[str] = ()) -> Config:
    flat = read(name, flags)
    try:
        return schema.from_flat(flat)
    except ShapeError:
        # The flag is at odds with a default that init_from is about to replace.
        require(
            not flat.get("init_from"),
            f"init_from={flat.get('init_from')} gives the model's shape; leave its sizes and head counts unset",
        )
        raise


def read(name: str, flags: Sequence[str] = ()) -> dict[str, Any]:
    """The values as they were written, with nothing derived from them yet."""
    path = _find(name)
    flat = _run_file(path) | _overrides(flags)
    if _inside_a_file.get():  # which builds on this config, and gives the run its own name
        return flat
    return flat | {"run_dir": flat.get("run_dir") or f"runs/{path.stem}"}


def load_with_data(name: str, flags: Sequence[str]) -> Config:
    config = load(name, flags)
    require(
        config.data.train.strip(), f"{name} has no data.train; name yours with --config.data.train='corpus/*.jsonl'"
    )
    return config


def _find(name: str) -> Path:
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.py"))}
    path = Path(name).expanduser()
    if name in presets and not path.is_file():
        return presets[name]
    require(path.is_file(), f"--config={name} is neither a file nor a preset; the presets are {', '.join(presets)}")
    return path


def _run_file(path: Path) -> dict[str, Any]:
    entered = _inside_a_file.set(True)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    finally:
        _inside_a_file.reset(entered)
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"{path} must define get_config(), which edits jaxllama.config.defaults() and returns it")
    return schema.flatten(config.to_dict() if isinstance(config, ConfigDict) else config)


def _overrides(flags: Sequence[str]) -> dict[str, str]:
    overrides = {}
    for flag in flags:
        require(
            flag.startswith("--config."),
            f"{flag!r} is not understood; write --config.KEY=VALUE with no space, and quote a value that holds one",
        )
        key, has_value, value = flag.removeprefix("--config.").partition("=")
        schema.check_key(key)
        is_switch = schema.KEYS[key][0] in (bool, bool | None)
        require(has_value or is_switch, f"{flag} has no value; write {flag}=VALUE with no space")
        overrides[key] = value if has_value else "True"
    return overrides
