"""Text in scripts that the default font lacks, with and without an installed font that has them."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from ifsgen.constructor import AffineSystem, resolve
from ifsgen.data.tabular.schema import Column
from ifsgen.report import fonts, marginals, pictures
from ifsgen.report.fractals import construct
from ifsgen.report.plotting import render_figure

pytestmark = pytest.mark.filterwarnings("error")  # Matplotlib warns about each glyph that it draws as a box.

COLUMNS = [Column("身長 (cm)", "number"), Column("都市", "category", "object", levels=["東京", "Kyoto", "大阪"])]
ROWS = np.c_[np.arange(60.0), np.arange(60) % 3]
JAPANESE_CHARACTERS = "身長都市東京大阪"


def write_font(path, characters):
    """Write a TrueType font of medium weight that draws each of `characters` as a triangle."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 800))
    pen.lineTo((800, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())

    builder = FontBuilder(unitsPerEm=1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Medium"})
    builder.setupOS2(usWeightClass=500)
    builder.setupPost()
    builder.save(path)


def clear_font_caches():
    fonts._list_installed_fonts.cache_clear()
    fonts._find_font_path.cache_clear()
    fonts._register_font.cache_clear()
    font_manager.fontManager._findfont_cached.cache_clear()


@pytest.fixture(autouse=True)
def font_directory(monkeypatch, tmp_path):
    """An empty directory that replaces the system's fonts. The fonts that matplotlib bundles remain."""
    directory = tmp_path / "fonts"
    directory.mkdir()
    manager = font_manager.fontManager
    bundled_fonts = [entry for entry in manager.ttflist if Path(entry.fname).is_relative_to(matplotlib.get_data_path())]
    monkeypatch.setattr(manager, "ttflist", bundled_fonts)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(path) for path in directory.iterdir()])
    clear_font_caches()
    yield directory
    clear_font_caches()


@pytest.fixture
def draw_labels(monkeypatch):
    """A function that draws `COLUMNS`, and returns the titles, the category labels and the labels of a point plot."""

    def render_and_return(figure):
        render_figure(figure)
        return figure

    monkeypatch.setattr(marginals, "render_figure", render_and_return)
    monkeypatch.setattr(pictures, "render_figure", render_and_return)

    def draw():
        panels = marginals.plot_marginals(COLUMNS, ROWS, ROWS, {}).axes
        (axes,) = pictures.PointPlotter(ROWS, [column.name for column in COLUMNS], False).plot_points(ROWS, "").axes
        titles = [panel.get_title() for panel in panels]
        categories = [label.get_text() for label in panels[1].get_xticklabels()]
        return titles, categories, [axes.get_xlabel(), axes.get_ylabel()]

    return draw


def test_installed_font_draws_the_names(font_directory, draw_labels, caplog):
    write_font(font_directory / "triangles.ttf", JAPANESE_CHARACTERS)
    (font_directory / "corrupt.ttf").write_bytes(b"not a font")
    titles, categories, axis_labels = draw_labels()

    assert titles == ["身長 (cm)", "都市"]
    assert axis_labels == titles
    assert categories == ["東京", "Kyoto", "大阪"]
    assert not caplog.records


def test_names_that_no_font_can_draw_are_numbered(draw_labels, caplog):
    titles, categories, axis_labels = draw_labels()

    assert titles == ["column 1: … (cm)", "column 2"]
    assert axis_labels == titles
    assert categories == ["category 1", "Kyoto", "category 3"]
    assert not caplog.records


def test_text_without_a_substitute_keeps_its_drawable_characters():
    assert fonts.replace_missing_glyphs("2020年1月\nφ é $1$") == "2020…1…\nφ é $1$"


def test_system_name_that_no_font_can_draw_gives_no_warning(tmp_path):
    construct(AffineSystem(*resolve("cantor").arrays, name="三分集合"), 1, tmp_path)

    assert (tmp_path / "construct.png").exists()
