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


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    def is_there(page, file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = [(page, *link) for page in PAGES for link in re.findall(r"]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    assert links
    assert [link for link in links if not is_there(*link)] == []
