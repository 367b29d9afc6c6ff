"""Text from the user's data, such as column names, in any script.

Matplotlib's default font lacks many scripts, and draws a box for each missing glyph. Such characters are drawn with an
installed font that has them. Characters that no font has are omitted, and the text says so.
"""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, ft2font, rcParams

ELLIPSIS = "…"
REGULAR_STYLE_NAMES = ("Regular", "Book", "Normal", "Roman")
# The glyphs of these fonts are boxes that stand for whole Unicode blocks.
PLACEHOLDER_FAMILY_PATTERN = re.compile(r"last\s*resort", re.IGNORECASE)


class InstalledFont(NamedTuple):
    """A font file, with the Unicode code points of its glyphs."""

    path: str
    is_regular: bool
    code_points: np.ndarray


def replace_missing_glyphs(text: str, substitute: str | None = None) -> str:
    """Replace each run of characters that no installed font has by an ellipsis.

    Args:
        text: The text to draw.
        substitute: Another name for the same thing, such as "column 3". If characters are missing, it precedes the
            rest of `text`, or replaces `text` if no letter or digit remains.
    """
    missing_characters = "".join(char for char in _list_unsupported_characters(text) if not _find_font_path(char))
    if not missing_characters:
        return text

    remainder = re.sub(f"[{re.escape(missing_characters)}]+", ELLIPSIS, text)
    if substitute is None:
        return remainder
    return f"{substitute}: {remainder}" if any(char.isalnum() for char in remainder) else substitute


def get_text_properties(*texts: str) -> dict[str, Any]:
    """Return the keyword arguments with which matplotlib draws `texts` literally, in fonts that have their glyphs."""
    paths = dict.fromkeys(map(_find_font_path, _list_unsupported_characters("".join(texts))))
    fallback_families = [_register_font(path) for path in paths if path]
    return {"fontfamily": [*rcParams["font.family"], *fallback_families], "parse_math": False}


def _list_unsupported_characters(text: str) -> list[str]:
    """List the distinct characters of `text` that the default font lacks."""
    default_font = font_manager.findfont(font_manager.FontProperties())
    code_points = _read_code_points(default_font)
    return [char for char in dict.fromkeys(text) if char != "\n" and ord(char) not in code_points]


@cache
def _read_code_points(path: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(path).get_charmap())


@cache
def _find_font_path(character: str) -> str | None:
    """Return the path of the preferred font that has `character`, or None."""
    return next((font.path for font in _list_installed_fonts() if ord(character) in font.code_points), None)


@cache
def _list_installed_fonts() -> list[InstalledFont]:
    """List the scalable fonts. Regular styles come first, and then larger fonts, so that one text needs few fonts."""
    # Matplotlib's own list is a cache on disk, which omits the fonts that were installed after it was written.
    paths = {entry.fname for entry in font_manager.fontManager.ttflist} | set(font_manager.findSystemFonts())

    fonts = []
    for path in sorted(paths):
        try:
            face = ft2font.FT2Font(path)
        except (OSError, RuntimeError):  # The file was removed, or FreeType cannot read it.
            continue
        if face.scalable and not PLACEHOLDER_FAMILY_PATTERN.search(face.family_name):
            code_points = np.fromiter(face.get_charmap(), np.uint32)
            fonts.append(InstalledFont(path, face.style_name in REGULAR_STYLE_NAMES, code_points))
    return sorted(fonts, key=lambda font: (not font.is_regular, -len(font.code_points)))


@cache
def _register_font(path: str) -> str:
    """Give the font at `path` a family name of its own in matplotlib's list, and return that name.

    Its real family name could select another file with other glyphs, or log a warning about a missing weight.
    """
    font_entries = font_manager.fontManager.ttflist
    family = f"ifsgen fallback {len(font_entries)}"
    font_entries.append(font_manager.FontEntry(fname=path, name=family, size="scalable"))
    return family
