"""The recipes need packages of their own, so `tox -e recipes` runs them."""

from pages import BLOCK, run_page
from support import ROOT

PAGE = ROOT / "docs" / "recipes.md"


def test_each_recipe_matches_its_package(tmp_path, monkeypatch):
    run_page(PAGE, tmp_path, monkeypatch)


def test_each_recipe_is_short():
    recipes = [BLOCK.findall(part)[0] for part in PAGE.read_text("utf-8").split("\n## ")[1:]]
    assert len(recipes) == 4
    assert all(len([line for line in each.splitlines() if line]) <= 20 for each in recipes)
