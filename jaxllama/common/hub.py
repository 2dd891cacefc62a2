"""Finds a Hugging Face model's files. Only data is fetched, and nothing that comes with a model is ever run."""

import os
import re

from jaxllama.common import paths
from jaxllama.common.errors import UserError, require

NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def folder_of(name: str, *patterns: str) -> str:
    """A local folder as it is, or the cache folder of a hub model, with the files that match."""
    if os.path.isdir(local := paths.absolute(name)):
        return local
    require(not paths.is_remote(name), f"{name} is not a run directory; copy a Hugging Face model to a local folder")
    require(re.fullmatch(NAME, name), f"{name} does not exist; check the path")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        return snapshot_download(name, allow_patterns=list(patterns))
    except Exception as error:
        raise UserError(
            f"{name} is no local folder, and the Hugging Face hub did not give it ({type(error).__name__}); "
            "check the name, the network and your login"
        ) from error
