"""A smooth surface through the values at a wafer's sites, as a small picture that a page can hold."""

import base64
import struct
import zlib

import numpy as np

from hcm_monitor.method import Floats

_PIXELS = 48  # across the wafer; the browser smooths them
_SHADES = 48
_FEWEST_SITES = 9
_NARROWEST = 0.3  # the sites' spread one way, over that the other: a line of sites says nothing of the rest
_SLACK = 1e-6  # lets two sites share a place


def surface_of(xy: Floats, shares: Floats, scale: tuple[str, ...]) -> str:
    """A PNG's data URI, or nothing if the sites are too few.

    `xy` is (sites, 2), within the unit circle and with y downward. `shares` run from 0 to 1 along `scale`.
    """
    is_known = ~np.isnan(shares)
    if is_known.sum() < max(_FEWEST_SITES, len(shares) / 2):
        return ""
    xy = xy[is_known]
    shares = shares[is_known]
    widest, narrowest = np.linalg.svd(xy - xy.mean(0), compute_uv=False)
    if narrowest <= _NARROWEST * widest:
        return ""
    steps = (2 * np.arange(_PIXELS) + 1) / _PIXELS - 1
    grid = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    heights = _thin_plate(xy, shares, grid).clip(shares.min(), shares.max())  # it invents no extreme
    shades = (heights.clip(0, 1) * (_SHADES - 1)).round().astype(np.uint8).reshape(_PIXELS, _PIXELS)
    return "data:image/png;base64," + base64.b64encode(_png(shades, _palette(scale))).decode()


def _thin_plate(xy: Floats, values: Floats, grid: Floats) -> Floats:
    """The surface through the values that bends least."""

    def terms(points: Floats) -> Floats:
        squared = (points[:, :1] - xy[:, 0]) ** 2 + (points[:, 1:] - xy[:, 1]) ** 2
        return np.column_stack([squared * np.log(squared + 1e-30), np.ones(len(points)), points])

    at_sites = terms(xy) + _SLACK * np.eye(len(xy), len(xy) + 3)
    flat_far_away = np.hstack([at_sites[:, -3:].T, np.zeros((3, 3))])
    weights = np.linalg.solve(np.vstack([at_sites, flat_far_away]), np.append(values, [0, 0, 0]))
    return np.asarray(terms(grid) @ weights)


def _palette(scale: tuple[str, ...]) -> bytes:
    colours = np.array([list(bytes.fromhex(colour[1:])) for colour in scale])
    places = np.linspace(0, len(scale) - 1, _SHADES)
    channels = [np.interp(places, np.arange(len(scale)), channel) for channel in colours.T]
    return np.column_stack(channels).round().astype(np.uint8).tobytes()


def _png(shades: np.ndarray[tuple[int, ...], np.dtype[np.uint8]], palette: bytes) -> bytes:
    """Eight bits a pixel, from a palette. Written here, since a night's report loads no imaging library."""
    header = struct.pack(">IIBBBBB", _PIXELS, _PIXELS, 8, 3, 0, 0, 0)
    rows = np.pad(shades, ((0, 0), (1, 0))).tobytes()  # each begins with its filter: none
    content = b"\x89PNG\r\n\x1a\n"
    for kind, data in ((b"IHDR", header), (b"PLTE", palette), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
        content += struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    return content
