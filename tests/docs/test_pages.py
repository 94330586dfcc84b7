import re
import tomllib

import pytest

from patchkiln.config.operator import OperatorConfig, load_config
from patchkiln.config.policy import parse_policy
from tests.docs.pages import PAGES, ROOT, blocks

TOML = {f"{page.name}-{number}": text for page in PAGES for number, text in enumerate(blocks(page, "toml"))}
TOML["compose.toml"] = (ROOT / "compose.toml").read_text()


@pytest.mark.parametrize("name", TOML)
def test_toml_examples_load(name, tmp_path, monkeypatch):
    text = TOML[name]
    for variable in re.findall(r'env = "(\w+)"', text):
        monkeypatch.setenv(variable, "whsec_" + "c2VjcmV0" * 4 if "SECRET" in variable else "redis://localhost")
    keys = tomllib.loads(text).keys()
    if keys <= OperatorConfig.model_fields.keys():
        (tmp_path / "kiln.toml").write_text(text)
        loaded = load_config(tmp_path / "kiln.toml")
    else:
        loaded = parse_policy(text.encode())
    assert loaded.model_fields_set == keys
