"""Writes a run's model and tokenizer as a Hugging Face folder.

example: jaxllama export --checkpoint=runs/tiny --out=tiny-hf
"""

import os
import sys
from collections.abc import Sequence

from jaxllama.common import command


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.parser("export", __doc__)
    parser.add_argument("--checkpoint", required=True, help="a run directory")
    parser.add_argument("--out", required=True, help="the folder to create")
    parser.add_argument("--step", type=int, help="default: the newest")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    arguments = parser.parse_args(argv)

    def action() -> None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # the accelerators may be busy with this very run
        from jaxllama.run.export import export

        export(arguments.checkpoint, arguments.out, arguments.step, arguments.dtype)

    return command.run(action)


if __name__ == "__main__":
    sys.exit(main())
