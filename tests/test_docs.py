import re

from jaxllama.config import schema
from tests import support


def test_the_config_reference_lists_every_key_with_its_default():
    listed = {}
    for part in re.split(r"^## ", (support.ROOT / "docs" / "config.md").read_text(), flags=re.MULTILINE):
        section = part.partition("\n")[0].strip("`") + "." if part.startswith("`") else ""
        listed |= {
            section + key: default for key, default in re.findall(r"^\| `(\w+)` \| (?:`(.*?)` )?\|", part, re.MULTILINE)
        }
    expected = {key: "" if default == () else str(default) for key, (_, default) in schema.KEYS.items()}
    assert listed == {**expected, "run_dir": "runs/CONFIG_NAME"}
